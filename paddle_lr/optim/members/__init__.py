"""The members of an `Updater`. Each updates the parameters of one optimizer."""
