//! `replay --report`: one web page with no scripts and no links, which opens anywhere.

mod destination;
mod roofline;

use std::collections::HashMap;
use std::fmt::Write;
use std::io;
use std::path::{Path, PathBuf};

use oxidnn_core::device::Device;
use serde::Deserialize;

pub use self::destination::Ending;
use crate::summary::Row;
use crate::{Failure, Result, text};

/// What we use of a row of `bench/peer.py`.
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

/// Text from a log stays text.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().map_or(path.into(), |name| name.to_string_lossy().into())
}

impl<'a> Report<'a> {
    /// Finds out now, rather than after the run, whether the files will do.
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

    pub fn write(&self, device: &Device, files: &[Vec<Row>], ending: Ending) -> Result<()> {
        let mut body = format!("<p>{}</p>\n", escape(&device.to_string()));
        if ending == Ending::Interrupted {
            body +=
                "<p class=\"failure\">The run was interrupted. The totals cover only the passes that finished.</p>\n";
        }
        body.extend(files.iter().filter(|rows| !rows.is_empty()).map(|rows| self.section(rows)));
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

    fn section(&self, rows: &[Row]) -> String {
        let total = |line: &[Row]| line.iter().map(Row::total_us).sum::<f64>().abs();
        let mut lines: Vec<_> = rows.chunk_by(|a, b| (a.line, a.command) == (b.line, b.command)).collect();
        lines.sort_by(|a, b| total(b).total_cmp(&total(a)));
        let longest = lines.iter().map(|line| total(line).max(self.peer_us(line).unwrap_or(0.0))).fold(1e-9, f64::max);
        let failed = rows.iter().filter(|row| !row.passed()).count();
        let verified = rows.iter().filter(|row| row.verified == Some(true)).count();

        let mut html =
            format!("<h2>{}</h2>\n<p><b>{:.3} ms</b> with the counts. ", escape(rows[0].file), total(rows) / 1e3);
        let _ = write!(html, "{verified} of {} passes verified, {failed} failed.", rows.len());
        if let Some(peer) = lines.iter().map(|line| self.peer_us(line)).sum::<Option<f64>>().filter(|_| failed == 0) {
            let _ = write!(html, " The peer takes {:.3} ms: <b>{:.2}x</b> our time.", peer / 1e3, peer / total(rows));
        }
        let mut passes: Vec<_> =
            rows.iter().filter_map(|row| row.pass).chain((!self.peer.is_empty()).then_some("peer")).collect();
        passes.sort_unstable_by_key(|&pass| (pass != "forward", pass));
        passes.dedup();
        let legend: String =
            passes.iter().map(|pass| format!("<i class=\"{pass}\"></i>{} ", pass.replace('_', " "))).collect();
        let peer_headings = if self.peer.is_empty() { "" } else { "<th>peer us<th>ratio" };
        let _ = write!(
            html,
            "</p>\n<p class=\"legend\">{legend}</p>\n<table>\n<tr><th>line<th>count<th class=\"text\">problem<th class=\"text\">time with the count<th>us{peer_headings}"
        );
        lines.iter().for_each(|line| html += &self.table_row(line, total(line), longest));
        html + "\n</table>\n" + &roofline::plot(rows)
    }

    fn table_row(&self, line: &[Row], total: f64, longest: f64) -> String {
        let bar = |class: &str, time: f64, title: &str| {
            format!(
                "<i class=\"{class}\" style=\"width:{:.2}%\" title=\"{}\"></i>",
                100.0 * time / longest,
                escape(title)
            )
        };
        let pass = |row: &Row| match (row.complaint(), row.pass) {
            (None, Some(pass)) => bar(
                pass,
                row.total_us(),
                &format!("{pass}: {:.1} us, {}", row.time_us.unwrap_or(0.0), row.solver.unwrap_or("")),
            ),
            (why, _) => format!("<p class=\"failure\">{}</p>", escape(&why.unwrap_or_default())),
        };
        let (Row { line: number, count, command, label, .. }, peer) = (&line[0], self.peer_us(line));
        let bars = format!(
            "<div>{}</div><div>{}</div>",
            line.iter().map(pass).collect::<String>(),
            peer.map_or(String::new(), |time| bar("peer", time, "peer"))
        );
        let beside = match peer.filter(|_| line.iter().all(Row::passed)) {
            Some(peer) => {
                format!("<td>{peer:.1}<td{}>{:.2}x", if peer < total { " class=\"failure\"" } else { "" }, peer / total)
            }
            None => "<td><td>".repeat(usize::from(!self.peer.is_empty())),
        };
        format!(
            "\n<tr><td>{number}<td>{count}<td class=\"text\" title=\"{}\">{}<td class=\"bars text\">{bars}<td>{total:.1}{beside}",
            escape(command),
            escape(label)
        )
    }
}
