"""The verdict on a rank that keeps the others waiting. Other signals add the ways to find one."""
