"""Jobs that plan their own training runs: fit, finetune and distill."""
