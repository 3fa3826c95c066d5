// A live chart. Plotly draws its backdrop once, and whatever moves goes on a canvas above that.
const DASHES = { solid: [], dash: [8, 4], dot: [2, 3], dashdot: [9, 3, 2, 3] };

class Board {
  constructor(id) {
    this.element = byId(id);
    [this.backdrop, this.canvas] = this.element.children;
  }

  show(chart) {
    const wide = this.element.clientWidth > 500, showscale = wide && chart.height_map !== null;
    const traces = tracesOf(chart, { time: Infinity, opacityOf: () => 1, small: !showscale });
    const shape = layout(chart, false);
    this.chart = chart;
    this.margin = shape.margin = { l: chart.y.log || Math.max(...chart.y.limits.map(Math.abs)) > 999 ? 92 : 58, r: showscale ? 84 : 10, t: 26, b: 44, autoexpand: false };
    shape.xaxis.automargin = shape.yaxis.automargin = false;
    shape.uirevision = undefined;
    Plotly.react(this.backdrop, traces, shape, { staticPlot: true, responsive: true });
  }

  get area() {
    const { l, r, t, b } = this.margin;
    return [l, t, this.element.clientWidth - l - r, this.element.clientHeight - t - b];
  }

  // Clears the canvas. Then `pixel` turns a chart's coordinates into the canvas's.
  begin() {
    const { canvas, element } = this, [left, top, width, height] = this.area;
    canvas.width = element.clientWidth * devicePixelRatio;
    canvas.height = element.clientHeight * devicePixelRatio;
    const pen = (this.pen = canvas.getContext("2d"));
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.rect(left, top, width, height);
    pen.clip();
    pen.lineJoin = "round";
    const [across, up] = [this.chart.x, this.chart.y].map(({ limits, log }) => {
      const bend = log ? (value) => Math.log(Math.max(value, 1e-300)) : (value) => value, [low, high] = limits.map(bend);
      return (value) => (bend(value) - low) / (high - low);
    });
    this.pixel = ([x, y]) => {
      const a = across(x) - 0.5, b = up(y) - 0.5, far = Math.max(1, Math.abs(a) / 40, Math.abs(b) / 40);
      return [left + width * (0.5 + a / far), top + height * (0.5 - b / far)];
    };
  }

  coordinates(event) {
    const box = this.element.getBoundingClientRect(), [left, top, width, height] = this.area;
    const shares = [(event.clientX - box.left - left) / width, 1 - (event.clientY - box.top - top) / height];
    return [this.chart.x, this.chart.y].map(({ limits: [low, high] }, at) => low + (high - low) * Math.min(Math.max(shares[at], 0), 1));
  }

  line(points, { colour, dash }, width, dots = []) {
    const { pen } = this;
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: width });
    pen.setLineDash(DASHES[dash]);
    pen.beginPath();
    // Dashes along a line that runs far off would take long to draw.
    let before = null;
    for (const point of points) {
      const at = this.pixel(point), far = Math.abs(at[0]) + Math.abs(at[1]) > 4000;
      if (Number.isFinite(at[0] + at[1])) pen[!before || (far && before.far) ? "moveTo" : "lineTo"](...at);
      before = Number.isFinite(at[0] + at[1]) && { far };
    }
    pen.stroke();
    for (const [at, dot] of dots.entries()) {
      pen.beginPath();
      pen.arc(...this.pixel(dot), at === dots.length - 1 ? 5 : 2.5, 0, 2 * Math.PI);
      pen.fill();
    }
  }

  arrow(tail, head, colour) {
    const { pen } = this, [x, y] = head, turn = Math.atan2(y - tail[1], x - tail[0]);
    if (!(Math.hypot(x - tail[0], y - tail[1]) > 4)) return;
    Object.assign(pen, { strokeStyle: colour, lineWidth: 2.5 });
    pen.setLineDash([]);
    pen.beginPath();
    pen.moveTo(...tail);
    pen.lineTo(x, y);
    for (const side of [-0.45, 0.45]) {
      pen.moveTo(x, y);
      pen.lineTo(x - 11 * Math.cos(turn + side), y - 11 * Math.sin(turn + side));
    }
    pen.stroke();
  }
}
