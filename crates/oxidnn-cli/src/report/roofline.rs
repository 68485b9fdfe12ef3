//! The roofline plot: each pass's speed against its arithmetic intensity, on logarithmic axes.

use std::fmt::Write;

use super::escape;
use crate::summary::Row;

const SIZE: (f64, f64) = (860.0, 380.0);
/// Room for the labels, on the left and below.
const MARGIN: (f64, f64) = (70.0, 45.0);

/// Whole powers of ten around some values, mapped onto pixels.
struct Scale {
    decades: (i32, i32),
    pixels: (f64, f64),
}

impl Scale {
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

/// An SVG with its heading, or nothing if no pass does arithmetic. The roof is the best of each rate that the run saw.
pub fn plot(rows: &[Row]) -> String {
    let point = |row: &Row| Some((row.flops? as f64 / row.bytes? as f64, row.flops? as f64 / row.time_us? / 1e3));
    let points: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row, point(row).filter(|(x, y)| x.is_normal() && y.is_normal())?)))
        .collect();
    if points.is_empty() {
        return String::new();
    }
    let left = MARGIN.0;
    let right = SIZE.0 - 20.0;
    let top = 10.0;
    let bottom = SIZE.1 - MARGIN.1;
    let across = Scale::new(points.iter().map(|(_, (x, _))| *x), (left, right));
    let up = Scale::new(points.iter().map(|(_, (_, y))| *y), (bottom, top));
    let (bandwidth, peak) =
        points.iter().fold((0.0, 0.0), |(bandwidth, peak), (_, (x, y))| ((y / x).max(bandwidth), y.max(peak)));

    let mut svg = format!(
        "<h3>Roofline</h3>\n<p>The roof is the best that this run reached: {peak:.0} GFLOP/s and {bandwidth:.0} GB/s. A dot's area follows its share of the time.</p>\n"
    );
    let _ = write!(svg, "<svg viewBox=\"0 0 {} {}\" role=\"img\" aria-label=\"Roofline plot\">", SIZE.0, SIZE.1);
    for (value, x) in across.ticks() {
        let _ = write!(
            svg,
            "<path d=\"M{x:.1} {top}V{bottom}\"/><text x=\"{x:.1}\" y=\"{}\">{value}</text>",
            bottom + 16.0
        );
    }
    for (value, y) in up.ticks() {
        let _ = write!(
            svg,
            "<path d=\"M{left} {y:.1}H{right}\"/><text class=\"end\" x=\"{}\" y=\"{:.1}\">{value}</text>",
            left - 6.0,
            y + 4.0
        );
    }
    let start = 10f64.powi(across.decades.0).max(10f64.powi(up.decades.0) / bandwidth);
    let foot = (across.at(start), up.at(start * bandwidth));
    let ridge = (across.at(peak / bandwidth), up.at(peak));
    let _ =
        write!(svg, "<path class=\"roof\" d=\"M{:.1} {:.1}L{:.1} {:.1}H{right}\"/>", foot.0, foot.1, ridge.0, ridge.1);
    let _ = write!(svg, "<text x=\"{}\" y=\"{}\">FLOP per byte</text>", (left + right) / 2.0, SIZE.1 - 6.0);
    let _ = write!(svg, "<text transform=\"translate(12 {}) rotate(-90)\">GFLOP/s</text>", bottom / 2.0);

    let largest = points.iter().map(|(row, _)| row.total_us()).fold(1e-9, f64::max);
    for (row, (x, y)) in points {
        let pass = row.pass.unwrap_or("");
        let radius = (9.0 * (row.total_us() / largest).sqrt()).max(2.5);
        let title = escape(&format!("line {}: {} {pass}, {y:.0} GFLOP/s", row.line, row.label));
        let _ = write!(
            svg,
            "\n<circle class=\"{pass}\" cx=\"{:.1}\" cy=\"{:.1}\" r=\"{radius:.1}\"><title>{title}</title></circle>",
            across.at(x),
            up.at(y)
        );
    }
    svg + "</svg>\n"
}
