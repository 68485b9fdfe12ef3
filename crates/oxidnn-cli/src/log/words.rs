//! Finding the commands in one line, whatever stands around them.

use crate::bases::is_miopen_base;

pub const PROGRAM: &str = "MIOpenDriver";

/// A command as one line has it.
pub struct Found {
    pub count: u64,
    /// Whether MIOpen's logger wrote it, rather than a person or a script.
    pub logged: bool,
    /// The base and its flags.
    pub words: Vec<String>,
    pub notices: Vec<String>,
}

pub fn commands(line: &str) -> Vec<Found> {
    let mut pieces = line.split(PROGRAM);
    let mut before = pieces.next().unwrap_or("");
    let (count, doubt) = if before.len() < line.len() { leading_count(before) } else { (1, None) };
    let mut found = Vec::new();
    for piece in pieces {
        let logged = std::mem::replace(&mut before, piece).contains("Command [");
        // Processes that share a log sometimes write into each other's lines.
        let own =
            ["MIOpen(", "MIOpen:"].iter().filter_map(|next| piece.find(next)).min().map_or(piece, |end| &piece[..end]);
        let rest = own.strip_prefix(".exe").unwrap_or(own);
        let mut notices = Vec::from_iter(doubt.map(str::to_owned));
        let words = match rest.strip_prefix(['\'', '"']).map(str::trim_start).and_then(|rest| rest.strip_prefix(',')) {
            Some(items) => list_items(items),
            None => shell_words(rest.trim_start_matches([':', '\'', '"']), &mut notices),
        };
        // "MIOpenDriver from the build folder" is prose, but a mistyped base with flags after it is a bad command.
        let has_flags = |flags: &[String]| flags.iter().any(|word| word.starts_with('-'));
        let is_command = match &words[..] {
            [base, flags @ ..] if is_miopen_base(base) => flags.is_empty() || has_flags(flags),
            [base, flag, _, ..] => !base.starts_with('-') && flag.len() > 1 && flag.starts_with('-'),
            _ => false,
        };
        if is_command
            && (words.len() > 1 || !logged)
            && rest.starts_with(|c: char| c.is_whitespace() || ":'\"".contains(c))
        {
            found.push(Found { count, logged, words, notices });
        }
    }
    found
}

/// The count in front of a line. MIOpen can put a thread id in the same place, but never indents it as `uniq -c` does.
fn leading_count(before: &str) -> (u64, Option<&'static str>) {
    let Some((number, rest)) = before.trim_start().split_once(char::is_whitespace) else { return (1, None) };
    let Some(count) = number.parse().ok().filter(|_| !number.starts_with('+')) else { return (1, None) };
    let only_a_path_follows = !rest.trim_start().contains(char::is_whitespace);
    let padded_by_uniq = before.starts_with(' ') && [4, 7].contains(&(before.len() - rest.len() - 1));
    match only_a_path_follows || padded_by_uniq {
        true => (count, None),
        false => {
            (1, Some("a number in front of a log prefix is taken for a thread id, unless it is padded as by `uniq -c`"))
        }
    }
}

/// The rest of a Python or JSON list of arguments.
fn list_items(text: &str) -> Vec<String> {
    let (mut items, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() && !rest.starts_with([']', ')']) {
        let (item, after) = match rest.chars().next().filter(|quote| ['\'', '"'].contains(quote)) {
            Some(quote) => rest[1..].split_once(quote).unwrap_or((&rest[1..], "")),
            None => rest.split_at(rest.find([',', ']', ')']).unwrap_or(rest.len())),
        };
        items.push(item.trim().to_owned());
        rest = after.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
    }
    items
}

/// The words up to whatever ends a command: an operator, a redirection, a comment, or the quote that closes it.
fn shell_words(text: &str, notices: &mut Vec<String>) -> Vec<String> {
    let (mut words, mut rest) = (Vec::<String>::new(), text.trim_start());
    while !rest.is_empty() {
        let is_value = words.last().is_some_and(|last| last.starts_with('-') && last.parse::<f64>().is_err());
        if rest.starts_with(['#', '&', '<']) || rest.trim_start_matches(['1', '2']).starts_with('>') {
            break;
        }
        let quoted = rest
            .chars()
            .next()
            .filter(|quote| ['\'', '"'].contains(quote))
            .and_then(|quote| rest[1..].split_once(quote));
        if let Some((word, after)) = quoted.filter(|(word, _)| is_value || word.starts_with('-') || words.is_empty()) {
            words.push(word.to_owned());
            rest = after.trim_start();
            continue;
        }
        let (word, after) =
            rest.split_at(rest.find(|c: char| c.is_whitespace() || ";|>`'\"".contains(c)).unwrap_or(rest.len()));
        match word.strip_prefix("-\\") {
            Some(escaped) => words.push(format!("-{escaped}")),
            None if word.starts_with('$') && !is_value && !words.is_empty() => {
                notices.push(format!("the shell variable {word} is taken to be empty"))
            }
            // Before a closing quote, a backslash is its escape or that of a newline in a JSON string.
            None if after.starts_with('"') => {
                words.push(word.trim_end_matches("\\n").trim_end_matches('\\').to_owned())
            }
            None => words.push(word.to_owned()),
        }
        words.pop_if(|word| word.is_empty());
        if !after.starts_with(char::is_whitespace) {
            break;
        }
        rest = after.trim_start();
    }
    words
}
