"""Metrics for `dspy.Evaluate` and for any DSPy optimizer, GEPA included."""

from spin_dspy.optimizers.metrics import critic_metric, cut_metric, plan_metric, valid_plan

__all__ = ["critic_metric", "cut_metric", "plan_metric", "valid_plan"]
