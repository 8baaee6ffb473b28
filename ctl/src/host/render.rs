//! The text that the host commands share.

use std::collections::BTreeMap;

use numasteer_model::host::report::{Effect, Row};

use crate::output::Table;

const WIDTH: usize = 100;
/// A table with more rows than this shows only the first few of each kind.
const LONGEST_TABLE: usize = 60;
const ROWS_OF_A_KIND: usize = 10;

/// A table whose rows can have lines of prose below them. A row starts with its key, and ends
/// with its result.
pub struct NotedTable<const N: usize> {
    headings: [&'static str; N],
    rows: Vec<([String; N], Vec<String>)>,
}

impl<const N: usize> NotedTable<N> {
    pub fn new(headings: [&'static str; N]) -> Self {
        Self { headings, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: [&str; N], notes: impl IntoIterator<Item = String>) {
        self.rows.push((cells.map(String::from), notes.into_iter().collect()));
    }

    /// Nothing if it has no rows.
    pub fn render(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let most = if self.rows.len() > LONGEST_TABLE { ROWS_OF_A_KIND } else { usize::MAX };
        let (mut table, mut notes) = (Table::new(self.headings), vec![&[][..]]);
        let mut counts = BTreeMap::<_, usize>::new();
        for (cells, below) in &self.rows {
            let count = counts.entry((family(&cells[0]), &cells[N - 1])).or_default();
            *count += 1;
            if *count <= most {
                table.row(cells);
                notes.push(below);
            }
        }
        let noted = |(line, notes): (&str, &[String])| format!("{line}\n") + &each("    ", notes);
        let mut text: String = table.to_string().lines().zip(notes).map(noted).collect();
        for ((family, result), count) in counts.into_iter().filter(|(_, count)| *count > most) {
            let more = count - most;
            text += &wrapped("", &format!("and {more} more of {family}: {result} (see --json)"));
        }
        text + "\n"
    }
}

/// `/sys`, `net` or `cpu_latency`.
fn family(key: &str) -> &str {
    let end = key.match_indices(['/', '.', '[']).find(|(at, _)| *at > 0);
    end.map_or(key, |(at, _)| &key[..at])
}

/// `text` after `lead`, with further lines indented as far.
pub fn wrapped(lead: &str, text: &str) -> String {
    crate::wrap::beside(lead, text, WIDTH)
}

pub fn each(lead: &str, texts: &[String]) -> String {
    texts.iter().map(|text| wrapped(lead, text)).collect()
}

pub fn or_dash(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or("-")
}

pub fn owners(owners: &[String]) -> impl Iterator<Item = String> {
    owners.iter().map(|owner| format!("other owner: {owner}"))
}

pub fn effect(effect: Effect) -> &'static str {
    match effect {
        Effect::Unchanged => "unchanged",
        Effect::Live => "live",
        Effect::NeedsRestart => "needs restart",
        Effect::Unsupported => "unsupported here",
        Effect::Unknown => "unknown",
    }
}

/// Folds neighbours that differ only in their CPU, disk or interrupt into one row.
pub fn folded(rows: &[Row]) -> Vec<Row> {
    fn parts(row: &Row) -> Option<(&str, &str)> {
        row.key.strip_suffix(']')?.split_once('[')
    }
    let alike = |one: &Row, other: &Row| {
        parts(one).zip(parts(other)).is_some_and(|(one, other)| one.0 == other.0)
            && *one == Row { key: one.key.clone(), path: one.path.clone(), ..other.clone() }
    };
    let fold = |group: &[Row]| match (parts(&group[0]), group.last().and_then(parts)) {
        (Some((name, first)), Some((_, last))) if group.len() > 2 => {
            let key = format!("{name}[{first}..{last}] ({})", group.len());
            vec![Row { key, ..group[0].clone() }]
        }
        _ => group.to_vec(),
    };
    rows.chunk_by(alike).flat_map(fold).collect()
}
