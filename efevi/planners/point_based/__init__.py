"""`solve`: bounds on the best value of an unending task, and a policy that earns the lower."""
