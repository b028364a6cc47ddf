"""What transforms are built from: their interface, the rewriter, and the run-time guards."""
