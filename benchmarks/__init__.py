"""Ratios of time against baselines. All but those in `whole` need only torch."""
