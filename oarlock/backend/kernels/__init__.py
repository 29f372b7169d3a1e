"""The operations that have a native form, each beside the plain form that it must equal."""
