//! Commands in a column of a table: CSV, TSV, semicolons or Markdown.

use std::ops::Range;

use super::commands::has_command;

pub const DELIMITERS: [char; 4] = ['\t', ';', '|', ','];

/// A column is the count if its heading has one of these words.
const COUNT_HEADINGS: [&str; 12] = [
    "count",
    "counts",
    "cnt",
    "calls",
    "times",
    "occurrences",
    "instances",
    "invocations",
    "repeats",
    "repetitions",
    "freq",
    "frequency",
];
const COMMAND_HEADINGS: [&str; 6] = ["command", "commands", "cmd", "config", "args", "miopendriver"];

/// Longer text is a sentence, and no heading.
const LONGEST_HEADING: usize = 40;

/// The range of each cell of a row. A delimiter between double quotes belongs to its cell.
pub fn cells(row: &str, delimiter: char) -> Vec<Range<usize>> {
    let mut cells = Vec::new();
    let mut start = 0;
    let mut is_quoted = false;
    for (at, c) in row.char_indices() {
        is_quoted ^= c == '"';
        if c == delimiter && !is_quoted {
            cells.push(start..at);
            start = at + 1;
        }
    }
    cells.push(start..row.len());
    cells
}

/// A table's first row.
pub struct Header {
    delimiter: char,
    columns: usize,
    count_column: Option<usize>,
}

impl Header {
    /// The header that a line is, if it names a column of counts or of commands.
    pub fn parse(line: &str) -> Option<Self> {
        let delimiter = DELIMITERS.into_iter().find(|&delimiter| line.contains(delimiter))?;
        let headings = Vec::from_iter(cells(line, delimiter).into_iter().map(|cell| line[cell].trim()));
        let is_heading = |text: &&str| text.len() <= LONGEST_HEADING && !text.contains([':', '=']);
        if headings.len() < 2 || !headings.iter().all(is_heading) {
            return None;
        }
        let column_of = |names: &[&str]| {
            let is_named = |word: &str| names.iter().any(|name| name.eq_ignore_ascii_case(word));
            headings.iter().position(|heading| heading.split(|c: char| !c.is_alphabetic()).any(is_named))
        };
        let count_column = column_of(&COUNT_HEADINGS);
        let has_commands = column_of(&COMMAND_HEADINGS).is_some();
        (count_column.is_some() || has_commands).then_some(Self { delimiter, columns: headings.len(), count_column })
    }

    /// A row's count and its command, as their cells give them.
    pub fn split<'a>(&self, row: &'a str) -> Option<(&'a str, &'a str)> {
        let count_column = self.count_column?;
        let cells = cells(row, self.delimiter);
        // Further cells come from delimiters inside an unquoted command, such as those of `-R 0,2`.
        let surplus = cells.len().checked_sub(self.columns)?;
        let first = cells[..self.columns].iter().position(|cell| has_command(&row[cell.clone()]))?;
        let count = match count_column.cmp(&first) {
            std::cmp::Ordering::Less if surplus == 0 || first == count_column + 1 => &cells[count_column],
            std::cmp::Ordering::Greater => &cells[count_column + surplus],
            _ => return None,
        };
        Some((&row[count.clone()], &row[cells[first].start..cells[first + surplus].end]))
    }
}
