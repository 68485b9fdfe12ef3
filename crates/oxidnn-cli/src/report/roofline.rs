//! The roofline plot: each pass's speed against its arithmetic intensity, on logarithmic axes.

use super::{Peaks, escape};
use crate::summary::Row;

// The picture's size, and the edges of the plot within it. The labels are on the left and below.
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 45.0;
const NAME_WIDTH: f64 = 36.0;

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

    fn least(&self) -> f64 {
        10f64.powi(self.decades.0)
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

/// Renders an SVG with its heading, or nothing if no pass does arithmetic.
pub fn plot(rows: &[Row], peaks: &Peaks) -> String {
    let points: Vec<_> = rows.iter().filter_map(Point::new).collect();
    if points.is_empty() {
        return String::new();
    }
    // The axes reach the ridge points, so that each roof shows its slope and its top.
    let rates = || peaks.rates.iter().map(|&(_, gflops)| gflops);
    let ridges = rates().filter_map(|gflops| Some(gflops / peaks.bandwidth?));
    let x_axis = Axis::new(points.iter().map(|point| point.flops_per_byte).chain(ridges), (LEFT, RIGHT));
    let y_axis = Axis::new(points.iter().map(|point| point.gflops).chain(rates()), (BOTTOM, TOP));

    let mut svg = format!("<h3>Roofline</h3>\n<p>{}</p>\n", caption(peaks));
    svg += &format!("<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"Roofline plot\">");
    svg += &grid(&x_axis, &y_axis);
    svg += &roofs(&x_axis, &y_axis, peaks);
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

fn caption(peaks: &Peaks) -> String {
    let rates = peaks.rates.iter().map(|(dtype, gflops)| format!("{gflops:.0} GFLOP/s in {dtype}"));
    let bandwidth = peaks.bandwidth.map(|bandwidth| format!("{bandwidth:.0} GB/s from memory"));
    let figures = Vec::from_iter(rates.chain(bandwidth));
    let roofs = match figures.is_empty() {
        true => "The device's peaks could not be measured.".into(),
        false => format!("The roofs are the device's peaks: {}.", figures.join(", ")),
    };
    roofs
        + " An arithmetic peak is the rate of a large matrix product. A dot's area follows its share of the time."
        + " A pass can be above the slope if its tensors stay in a cache, and above the top with Winograd's method."
}

/// For each type, draws the bandwidth's slope from where it enters the plot up to the ridge point, and the peak from there on.
fn roofs(x_axis: &Axis, y_axis: &Axis, peaks: &Peaks) -> String {
    let mut svg = String::new();
    for (index, &(dtype, peak)) in peaks.rates.iter().enumerate() {
        let top = y_axis.at(peak);
        let slope = peaks.bandwidth.map_or(format!("{LEFT} {top:.1}"), |bandwidth| {
            let start = x_axis.least().max(y_axis.least() / bandwidth);
            let foot = format!("{:.1} {:.1}", x_axis.at(start), y_axis.at(start * bandwidth));
            format!("{foot}L{:.1} {top:.1}", x_axis.at(peak / bandwidth))
        });
        svg += &format!("<path class=\"roof\" d=\"M{slope}H{RIGHT}\"/>");
        // Several types can have the same peak, so each name has a column of its own.
        let x = RIGHT - 4.0 - NAME_WIDTH * index as f64;
        svg += &format!("<text class=\"end\" x=\"{x}\" y=\"{:.1}\">{dtype}</text>", top - 4.0);
    }
    svg
}
