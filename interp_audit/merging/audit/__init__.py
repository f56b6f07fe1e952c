"""The merge audit: merge every pair of models by every method, and evaluate each merge.

`pipeline` runs the steps: `input_resolver` reads the models and the data, `planner` lists the jobs,
and `executor` computes them into a `ledger`. `analysis` derives all results from ledgers alone.
"""
