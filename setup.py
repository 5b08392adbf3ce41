"""Package discovery: `cli/casctl` installs as `casctl`. All other settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["cas_lstm_plugins*"]) + find_packages("cli"),
    package_dir={"casctl": "cli/casctl"},
    package_data={"cas_lstm_plugins": ["py.typed"]},
)
