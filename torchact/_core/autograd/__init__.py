"""One differentiable pass: its execution, its operator and its autograd Functions."""
