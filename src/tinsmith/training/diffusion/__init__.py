"""Training a diffusion model: its rows, its target, the components that are held, and its sample grids."""
