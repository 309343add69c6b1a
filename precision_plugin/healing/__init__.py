"""Turn a failed or suspect run into promotions. This knows no optimizer, step or rollback."""
