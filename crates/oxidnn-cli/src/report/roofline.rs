//! The roofline plot: each pass's speed against its arithmetic intensity, on logarithmic axes.

use super::escape;
use crate::summary::Row;

// The picture's size, and the edges of the plot within it. The labels are on the left and below.
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 45.0;

/// A logarithmic axis, which maps the whole powers of ten around some values onto pixels.
struct Axis {
    decades: (i32, i32),
    pixels: (f64, f64),
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, pixels: (f64, f64)) -> Self {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        Self { decades: (low.log10().floor() as i32, high.log10().floor() as i32 + 1), pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let share = (value.log10() - f64::from(self.decades.0)) / f64::from(self.decades.1 - self.decades.0);
        self.pixels.0 + share * (self.pixels.1 - self.pixels.0)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> {
        (self.decades.0..=self.decades.1).map(|decade| 10f64.powi(decade)).map(|value| (value, self.at(value)))
    }
}

/// One pass on the plot.
struct Point<'a> {
    row: &'a Row<'a>,
    flops_per_byte: f64,
    gflops: f64,
}

impl<'a> Point<'a> {
    /// A pass that failed, or that does no arithmetic, has no place on logarithmic axes.
    fn new(row: &'a Row) -> Option<Self> {
        let flops = row.flops? as f64;
        let flops_per_byte = flops / row.bytes? as f64;
        let gflops = flops / row.time_us? / 1e3;
        (flops_per_byte.is_normal() && gflops.is_normal()).then_some(Self { row, flops_per_byte, gflops })
    }
}

/// Renders an SVG with its heading, or nothing if no pass does arithmetic. The roof is made of the best bandwidth and
/// the best arithmetic rate that the run reached.
pub fn plot(rows: &[Row]) -> String {
    let points: Vec<_> = rows.iter().filter_map(Point::new).collect();
    if points.is_empty() {
        return String::new();
    }
    let x_axis = Axis::new(points.iter().map(|point| point.flops_per_byte), (LEFT, RIGHT));
    let y_axis = Axis::new(points.iter().map(|point| point.gflops), (BOTTOM, TOP));
    let bandwidth = points.iter().map(|point| point.gflops / point.flops_per_byte).fold(0.0, f64::max);
    let peak = points.iter().map(|point| point.gflops).fold(0.0, f64::max);

    let mut svg = String::from("<h3>Roofline</h3>\n");
    svg += &format!("<p>The roof is the best that this run reached: {peak:.0} GFLOP/s and {bandwidth:.0} GB/s. ");
    svg += "A dot's area follows its share of the time.</p>\n";
    svg += &format!("<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"Roofline plot\">");
    svg += &grid(&x_axis, &y_axis);
    svg += &roof(&x_axis, &y_axis, bandwidth, peak);
    svg += &format!("<text x=\"{}\" y=\"{}\">FLOP per byte</text>", (LEFT + RIGHT) / 2.0, HEIGHT - 6.0);
    svg += &format!("<text transform=\"translate(12 {}) rotate(-90)\">GFLOP/s</text>", BOTTOM / 2.0);

    let longest_us = points.iter().map(|point| point.row.total_us()).fold(1e-9, f64::max);
    for Point { row, flops_per_byte, gflops } in points {
        let pass = row.pass.unwrap_or("");
        let x = x_axis.at(flops_per_byte);
        let y = y_axis.at(gflops);
        let radius = (9.0 * (row.total_us() / longest_us).sqrt()).max(2.5);
        let title = escape(&format!("line {}: {} {pass}, {gflops:.0} GFLOP/s", row.line, row.label));
        svg += &format!("\n<circle class=\"{pass}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius:.1}\">");
        svg += &format!("<title>{title}</title></circle>");
    }
    svg + "</svg>\n"
}

/// Draws a labelled line at each power of ten.
fn grid(x_axis: &Axis, y_axis: &Axis) -> String {
    let mut svg = String::new();
    for (value, x) in x_axis.ticks() {
        svg += &format!("<path d=\"M{x:.1} {TOP}V{BOTTOM}\"/>");
        svg += &format!("<text x=\"{x:.1}\" y=\"{}\">{value}</text>", BOTTOM + 16.0);
    }
    for (value, y) in y_axis.ticks() {
        svg += &format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\"/>");
        svg += &format!("<text class=\"end\" x=\"{}\" y=\"{:.1}\">{value}</text>", LEFT - 6.0, y + 4.0);
    }
    svg
}

/// Draws the bandwidth's slope from where it enters the plot up to the ridge point, and the peak from there on.
fn roof(x_axis: &Axis, y_axis: &Axis, bandwidth: f64, peak: f64) -> String {
    let start = 10f64.powi(x_axis.decades.0).max(10f64.powi(y_axis.decades.0) / bandwidth);
    let foot = format!("{:.1} {:.1}", x_axis.at(start), y_axis.at(start * bandwidth));
    let ridge = format!("{:.1} {:.1}", x_axis.at(peak / bandwidth), y_axis.at(peak));
    format!("<path class=\"roof\" d=\"M{foot}L{ridge}H{RIGHT}\"/>")
}
