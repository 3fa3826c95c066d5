"""Pictures of a race. Each is described once as a chart, and drawn by Matplotlib or Plotly."""
