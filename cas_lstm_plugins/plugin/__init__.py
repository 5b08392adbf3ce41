"""Everything that touches fairseq. No other package imports it, or hydra, or omegaconf.

- `adapters` registers each plain model and each named architecture.
- `tasks`, `criterions` and `optim` register what training needs. `stopping` ends a run, and `replay` speeds it up.
- `patches` mends fairseq.
- `calls` has what the rest of this project asks of fairseq.

Importing this file loads none of them: `cas_lstm_plugins.register` does, in the right order.
"""
