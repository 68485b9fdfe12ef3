//! Printing that does not panic when a pipe closes, and number formats.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line to standard output.
macro_rules! say {
    ($($format:tt)*) => { $crate::print::say(format_args!($($format)*)) };
}

/// Prints a line to standard error.
macro_rules! tell {
    ($($format:tt)*) => { drop(std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($format)*)))) };
}

/// Ends the process if the output cannot be written, since nothing that follows could be either.
pub fn say(line: std::fmt::Arguments) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}") {
        if error.kind() != ErrorKind::BrokenPipe {
            tell!("error: cannot write the output: {error}");
        }
        std::process::exit(1);
    }
}

/// A plain table. The columns whose heading starts with `>` are aligned to the right.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(headings.iter().map(|heading| heading.trim_start_matches('>')))
        .add_rows(rows);
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A bar on standard error, if that is a terminal, for work that starts by compiling.
pub fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed:>4} {wide_msg}");
    let progress = ProgressBar::new(steps as u64).with_message("compiling kernels");
    progress.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    progress.enable_steady_tick(Duration::from_secs(1));
    progress
}
