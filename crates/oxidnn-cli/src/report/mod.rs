//! `replay --report`: one web page with no scripts and no links, which opens anywhere.

mod destination;
mod peaks;
mod roofline;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use oxidnn_core::device::Device;
use serde::Deserialize;

pub use self::destination::Ending;
pub use self::peaks::Peaks;
use crate::summary::Row;
use crate::{Failure, Result, text};

/// The fields that the report needs from a row of `bench/peer.py`.
#[derive(Deserialize)]
struct PeerRow {
    file: String,
    line: usize,
    device: String,
    time_us: Option<f64>,
}

pub struct Report<'a> {
    path: &'a Path,
    /// The peer's time for all passes of a line, by device, file name and line.
    peer: HashMap<(String, String, usize), f64>,
}

/// Escapes text from a log, so that it cannot become markup.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().map_or(path.into(), |name| name.to_string_lossy().into())
}

impl<'a> Report<'a> {
    /// Checks the destination and reads the peer's rows now, so that a bad file is not found only after the run.
    pub fn new(path: &'a Path, logs: &[PathBuf], peer_rows: Option<&Path>) -> Result<Self> {
        destination::check(path, logs.iter().map(PathBuf::as_path).chain(peer_rows))?;
        let mut peer = HashMap::new();
        if let Some(rows) = peer_rows {
            let file = io::BufReader::new(text::decoded(std::fs::File::open(rows).map_err(Failure::reading(rows))?));
            for row in serde_json::Deserializer::from_reader(file).into_iter() {
                let PeerRow { file, line, device, time_us } = row.map_err(|why| Failure::reading(rows)(why.into()))?;
                *peer.entry((device, file_name(&file), line)).or_default() += time_us.unwrap_or(f64::NAN);
            }
        }
        Ok(Self { path, peer })
    }

    pub fn write(&self, device: &Device, peaks: &Peaks, files: &[Vec<Row>], ending: Ending) -> Result<()> {
        let mut body = format!("<p>{}</p>\n", escape(&device.to_string()));
        if ending == Ending::Interrupted {
            body +=
                "<p class=\"failure\">The run was interrupted. The totals cover only the passes that finished.</p>\n";
        }
        body.extend(files.iter().filter(|rows| !rows.is_empty()).map(|rows| self.section(rows, peaks)));
        let ending = if files.iter().flatten().any(Row::passed) { ending } else { Ending::NothingPassed };
        let page = include_str!("page.html").replacen("{ending}", &ending.meta_tag(), 1).replacen("{body}", &body, 1);
        destination::write(self.path, &page, ending)
    }

    /// The peer's time for a line's rows, with its count. It covers every pass, so an interrupted line has none.
    fn peer_us(&self, rows: &[Row]) -> Option<f64> {
        let Row { device, file, line, count, passes, .. } = rows[0];
        self.peer
            .get(&(device.into(), file_name(file), line))
            .filter(|time| time.is_finite() && rows.len() >= passes)
            .map(|time| time * count as f64)
    }

    /// Renders one file: its totals, a table of its lines with the slowest first, and a roofline plot.
    fn section(&self, rows: &[Row], peaks: &Peaks) -> String {
        let mut lines: Vec<_> = rows.chunk_by(|a, b| (a.line, a.command) == (b.line, b.command)).collect();
        lines.sort_by(|a, b| total_us(b).total_cmp(&total_us(a)));
        let bar_us = |line: &&[Row]| total_us(line).max(self.peer_us(line).unwrap_or(0.0));
        let longest_us = lines.iter().map(bar_us).fold(1e-9, f64::max);
        let peer_headings = if self.peer.is_empty() { "" } else { "<th>peer us<th>ratio" };

        let mut html = format!("<h2>{}</h2>\n", escape(rows[0].file));
        html += &format!("<p>{}</p>\n", self.totals(rows, &lines));
        html += &format!("<p class=\"legend\">{}</p>\n", self.legend(rows));
        html += "<table>\n<tr><th>line<th>count<th class=\"text\">problem";
        html += &format!("<th class=\"text\">time with the count<th>us{peer_headings}");
        for line in lines {
            html += &self.table_row(line, longest_us);
        }
        html += "\n</table>\n";
        html + &roofline::plot(rows, peaks)
    }

    fn totals(&self, rows: &[Row], lines: &[&[Row]]) -> String {
        let ours_us = total_us(rows);
        let failed = rows.iter().filter(|row| !row.passed()).count();
        let verified = rows.iter().filter(|row| row.verified == Some(true)).count();
        let mut html = format!("<b>{:.3} ms</b> with the counts. ", ours_us / 1e3);
        html += &format!("{verified} of {} passes verified, {failed} failed.", rows.len());
        let peer_us: Option<f64> = lines.iter().map(|line| self.peer_us(line)).sum();
        if let Some(peer_us) = peer_us
            && failed == 0
        {
            html += &format!(" The peer takes {:.3} ms: <b>{:.2}x</b> our time.", peer_us / 1e3, peer_us / ours_us);
        }
        html
    }

    /// Names the colour of each kind of pass, with the forward pass first.
    fn legend(&self, rows: &[Row]) -> String {
        let mut passes: Vec<_> = rows.iter().filter_map(|row| row.pass).collect();
        if !self.peer.is_empty() {
            passes.push("peer");
        }
        passes.sort_unstable_by_key(|&pass| (pass != "forward", pass));
        passes.dedup();
        passes.iter().map(|pass| format!("<i class=\"{pass}\"></i>{} ", pass.replace('_', " "))).collect()
    }

    /// Renders the passes of one line of the file. A bar of `longest_us` has the full width.
    fn table_row(&self, line: &[Row], longest_us: f64) -> String {
        let bar = |class: &str, time_us: f64, title: &str| {
            let percent = 100.0 * time_us / longest_us;
            format!("<i class=\"{class}\" style=\"width:{percent:.2}%\" title=\"{}\"></i>", escape(title))
        };
        let bar_or_failure = |row: &Row| match (row.complaint(), row.pass) {
            (None, Some(pass)) => {
                let title = format!("{pass}: {:.1} us, {}", row.time_us.unwrap_or(0.0), row.solver.unwrap_or(""));
                bar(pass, row.total_us(), &title)
            }
            (why, _) => format!("<p class=\"failure\">{}</p>", escape(&why.unwrap_or_default())),
        };
        let ours_us = total_us(line);
        let peer_us = self.peer_us(line);
        let our_bars: String = line.iter().map(bar_or_failure).collect();
        let peer_bar = peer_us.map_or(String::new(), |time_us| bar("peer", time_us, "peer"));

        let Row { line: number, count, command, label, .. } = &line[0];
        let mut html = format!("\n<tr><td>{number}<td>{count}");
        html += &format!("<td class=\"text\" title=\"{}\">{}", escape(command), escape(label));
        html += &format!("<td class=\"bars text\"><div>{our_bars}</div><div>{peer_bar}</div><td>{ours_us:.1}");
        if let Some(peer_us) = peer_us
            && line.iter().all(Row::passed)
        {
            let class = if peer_us < ours_us { " class=\"failure\"" } else { "" };
            html += &format!("<td>{peer_us:.1}<td{class}>{:.2}x", peer_us / ours_us);
        } else if !self.peer.is_empty() {
            html += "<td><td>";
        }
        html
    }
}

/// Adds up the rows' times, each with its count. An empty sum of floats is -0, which would print with its sign.
fn total_us(rows: &[Row]) -> f64 {
    rows.iter().map(Row::total_us).sum::<f64>().abs()
}
