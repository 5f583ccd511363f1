"""From interactions to a fitted model. `loop` runs epochs of a `Trainer`, as `Settings` say."""
