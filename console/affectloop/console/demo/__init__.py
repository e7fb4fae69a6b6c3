"""The closed loop without hardware: synthetic images, and a simulated participant who responds to them."""
