//! How often a line says that its command occurs: `12`, `1,200`, `12x`, `x12`, `12 calls` or a column of a table.

use super::table::{DELIMITERS, cells};

/// Signs and words that make a number a count. Where one starts with another, the longer comes first.
const MARKS: [&str; 9] = ["x", "\u{d7}", "*", "times", "calls", "call", "count", "occurrences", "repeat"];

/// Longer text is no count.
const LONGEST: usize = 48;

/// A number that stands beside a command.
#[derive(Clone, Copy)]
enum Number {
    /// It has one of the [`MARKS`].
    Marked(u64),
    Whole(u64),
    /// A fraction, a label such as `3:`, or something else that may or may not be meant as a count.
    Unclear,
}

/// Why a line's count is not certain, and what is assumed.
pub struct Doubt {
    pub assumed: u64,
    /// The text in question.
    pub text: String,
    pub why: &'static str,
}

const UNCLEAR: &str = "is not taken for a count; write a count as 1200 or 1200x";
const THREAD_ID: &str = "is taken for a thread id or a rank, and not for a count; write a count as 12x, or pad it as \
    `uniq -c` does";
const WHICH_COLUMN: &str = "is not taken for a count, since its column may hold something else; give the table a header \
    that names one column `count`";
const IN_COMMENT: &str = "is taken for the count";

impl Doubt {
    fn new(text: &str, why: &'static str) -> Self {
        Self { assumed: 1, text: text.trim().chars().take(LONGEST).collect(), why }
    }
}

/// Whether the text that ends a line is a count.
pub fn is_count(text: &str) -> bool {
    text.len() <= LONGEST && matches!(number(unwrapped(text)), Some(Number::Marked(_) | Number::Whole(_)))
}

/// The count in a cell whose heading says that it is one.
pub fn in_column(cell: &str) -> Result<u64, Doubt> {
    match cell_number(cell) {
        Some(Number::Marked(count) | Number::Whole(count)) => Ok(count),
        _ => with_exponent(unwrapped(cell)).ok_or_else(|| Doubt::new(cell, UNCLEAR)),
    }
}

/// A whole number as a spreadsheet may write it: `1.2E+03`.
fn with_exponent(text: &str) -> Option<u64> {
    let value: f64 = text.parse().ok()?;
    (text.contains(['e', 'E']) && value.fract() == 0.0 && (0.0..1e15).contains(&value)).then_some(value as u64)
}

/// The count that the text `before` and `after` a command gives, or 1. Below a header, a number in a cell is a count only
/// by its heading.
pub fn around(before: &str, after: &str, has_header: bool) -> Result<u64, Doubt> {
    let leading = leading(before)?;
    let trailing = trailing(after);
    let numbers = Vec::from_iter(leading.iter().chain(&trailing));
    let marked = numbers.iter().find_map(|it| if let Number::Marked(count) = it.number { Some(count) } else { None });
    if let Some(count) = marked.or_else(|| json_count(before)).or_else(|| json_count(after)) {
        return Ok(count);
    }
    let mut whole = numbers.iter().filter_map(|it| match it.number {
        Number::Whole(count) => Some((count, it)),
        _ => None,
    });
    match (whole.next(), whole.next(), numbers.first()) {
        (Some((count, it)), None, _) if !(has_header && it.is_cell) => Ok(count),
        (Some((_, it)), ..) => Err(Doubt::new(it.text, WHICH_COLUMN)),
        (None, _, Some(it)) => Err(Doubt::new(it.text, UNCLEAR)),
        (None, _, None) => in_comment(after),
    }
}

struct Candidate<'a> {
    text: &'a str,
    number: Number,
    is_cell: bool,
}

fn candidates_in_cells(row: &str, delimiter: char) -> Vec<Candidate<'_>> {
    let texts = cells(row, delimiter).into_iter().map(|cell| &row[cell]);
    texts.filter_map(|text| Some(Candidate { text, number: cell_number(text)?, is_cell: true })).collect()
}

fn leading(before: &str) -> Result<Vec<Candidate<'_>>, Doubt> {
    let miopen_prefix = ["MIOpen(", "MIOpen:"].iter().filter_map(|prefix| before.find(prefix)).min();
    let text = &before[..miopen_prefix.or_else(|| before.find("oxidnn:")).unwrap_or(before.len())];
    let text = text.trim_end_matches([' ', '"', '\'', '`', '$', '(', '[']);
    if let Some(delimiter) = text.chars().next_back().filter(|c| DELIMITERS.contains(c)) {
        return Ok(candidates_in_cells(text, delimiter));
    }

    let text = text.trim();
    let text = ["- ", "* ", "> "].iter().find_map(|bullet| text.strip_prefix(bullet)).unwrap_or(text).trim_start();
    let first = text.split([' ', '\t']).next().unwrap_or(text);
    let found = |text, number| Ok(vec![Candidate { text, number, is_cell: false }]);
    // GNU's `uniq -c` pads to seven characters and BSD's to four. MIOpen never indents a thread id.
    let indent = before.len() - before.trim_start_matches(' ').len();
    let is_from_uniq = indent > 0 && [4, 7].contains(&(indent + first.len()));
    match (number(text), number(first)) {
        (Some(marked @ Number::Marked(_)), _) | (_, Some(marked @ Number::Marked(_))) => found(text, marked),
        (_, Some(whole @ Number::Whole(_))) => {
            let is_grouped = !first.bytes().all(|byte| byte.is_ascii_digit());
            let is_alone = first == text && miopen_prefix.is_none();
            if is_from_uniq || is_grouped || is_alone { found(first, whole) } else { Err(Doubt::new(text, THREAD_ID)) }
        }
        (_, Some(Number::Unclear)) => found(first, Number::Unclear),
        // A column, and then a prefix of the log's own.
        (_, None) => match text.split(DELIMITERS).next().and_then(number) {
            Some(Number::Whole(_) | Number::Marked(_)) => found(first, Number::Unclear),
            _ => Ok(Vec::new()),
        },
    }
}

fn trailing(after: &str) -> Vec<Candidate<'_>> {
    let text = after.trim_start_matches([' ', '"', '\'', '`', ']']);
    if let Some(delimiter) = text.chars().next().filter(|c| DELIMITERS.contains(c)) {
        return candidates_in_cells(text, delimiter);
    }
    // After a colon, as a dictionary prints it.
    let text = unwrapped(text.trim_start_matches(':').trim_end().trim_end_matches(','));
    Vec::from_iter(number(text).map(|number| Candidate { text, number, is_cell: false }))
}

/// A comment such as `# 2x` may also be about speed, so it counts only with a notice.
fn in_comment(after: &str) -> Result<u64, Doubt> {
    let comment = after.trim_start().strip_prefix('#');
    match comment.and_then(number) {
        Some(Number::Marked(assumed)) => Err(Doubt { assumed, ..Doubt::new(after, IN_COMMENT) }),
        Some(_) => Err(Doubt::new(after, UNCLEAR)),
        None => Ok(1),
    }
}

fn json_count(text: &str) -> Option<u64> {
    let (_, value) = text.split_once("\"count\":")?;
    value.split([',', '}']).next()?.trim().parse().ok()
}

fn unwrapped(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`()[]{}".contains(c))
}

/// Markdown may set a cell in bold, and a spreadsheet may give a whole number one or two decimals.
fn cell_number(cell: &str) -> Option<Number> {
    let text = unwrapped(cell).trim_start_matches("**").trim_end_matches("**");
    number([".0", ".00", ",0", ",00"].iter().find_map(|decimals| text.strip_suffix(decimals)).unwrap_or(text))
}

fn number(text: &str) -> Option<Number> {
    let text = text.trim();
    if text.len() > LONGEST || !text.contains(|c: char| c.is_ascii_digit()) {
        return None;
    }
    if let Some(count) = whole_number(text) {
        return Some(Number::Whole(count));
    }
    let lowercase = text.to_lowercase();
    let inner = unwrapped(lowercase.trim_end_matches(':'));
    let beside_mark = MARKS.iter().find_map(|mark| inner.strip_prefix(mark).or_else(|| inner.strip_suffix(mark)));
    let digits = beside_mark.map_or(inner, |digits| digits.trim_matches([' ', ':', '=']));
    match whole_number(digits) {
        Some(count) if beside_mark.is_some() => Some(Number::Marked(count)),
        _ => {
            let is_numeric = |c: char| c.is_ascii_digit() || c.is_whitespace() || ".,_'ekm+".contains(c);
            digits.trim_start_matches('-').chars().all(is_numeric).then_some(Number::Unclear)
        }
    }
}

/// Digits, which may be grouped in thousands. A point groups nothing, since `1.200` is also a fraction.
fn whole_number(text: &str) -> Option<u64> {
    let groups = Vec::from_iter(text.split(|c: char| c.is_whitespace() || ",_'".contains(c)));
    let is_digits = |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    let is_grouped = match &groups[..] {
        // India groups in twos before the last three digits.
        [first, middle @ .., last] => {
            first.len() <= 3
                && !first.starts_with('0')
                && last.len() == 3
                && middle.iter().all(|it| [2, 3].contains(&it.len()))
        }
        _ => true,
    };
    if is_grouped && groups.iter().all(is_digits) { groups.concat().parse().ok() } else { None }
}
