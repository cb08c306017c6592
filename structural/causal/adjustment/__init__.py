"""Average effects when the covariates hold every confounder."""
