"""From interactions to a fitted model.

A `Fit` turns `Options` into `Settings` and a `Schedule`, and makes a `Run` for each of its phases.
A `Run` takes a `Trainer` through epochs, validates and saves. A `Trainer` takes the steps. Before
the first run come the `initial` rows; after it, `selection` chooses `smoothing` and `tower`.
"""
