//! The text that the host commands share.

use numasteer_model::host::report::{Effect, Row};
use numasteer_model::text::printable;

use crate::output::Table;

const WIDTH: usize = 100;

/// A table whose rows can have lines of prose below them.
pub struct NotedTable {
    table: Table,
    notes: Vec<Vec<String>>,
}

impl NotedTable {
    pub fn new<const N: usize>(headings: [&str; N]) -> Self {
        Self { table: Table::new(headings), notes: vec![Vec::new()] }
    }

    pub fn row<const N: usize>(
        &mut self,
        cells: [&str; N],
        notes: impl IntoIterator<Item = String>,
    ) {
        self.table.row(cells);
        self.notes.push(notes.into_iter().collect());
    }

    /// Nothing if it has no rows.
    pub fn render(&self) -> String {
        let noted = |(line, notes): (&str, &Vec<String>)| {
            notes.iter().fold(format!("{line}\n"), |text, note| text + &wrapped("    ", note))
        };
        let text: String = self.table.to_string().lines().zip(&self.notes).map(noted).collect();
        if self.notes.len() > 1 { text + "\n" } else { String::new() }
    }
}

/// `text` after `lead`, with further lines indented as far.
pub fn wrapped(lead: &str, text: &str) -> String {
    let (mut lines, mut width) = (lead.to_string(), lead.len());
    for word in printable(text).split(' ') {
        if width > lead.len() && width + word.len() >= WIDTH {
            lines += &format!("\n{:1$}", "", lead.len());
            width = lead.len();
        } else if width > lead.len() {
            lines.push(' ');
            width += 1;
        }
        lines += word;
        width += word.len();
    }
    lines + "\n"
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
