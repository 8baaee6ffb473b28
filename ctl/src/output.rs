//! Standard output: text, JSON and tables.

use std::io::{self, ErrorKind, IsTerminal, Write};

use numasteer_model::text::printable;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::Options;

/// Prints `value` as JSON under `--json`, and what `render` makes of it otherwise.
pub fn show<T: Serialize>(
    options: &Options,
    value: &T,
    render: impl FnOnce(&T) -> String,
) -> io::Result<()> {
    if options.json { json(value) } else { text(&render(value)) }
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    text(&serde_json::to_string_pretty(value)?)
}

/// Ends with one newline. A reader that has gone away, as `head` does, is no failure.
pub fn text(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn colour_wanted() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Columns that line up. Cells may hold users' text: it is made printable here.
pub struct Table {
    rows: Vec<Vec<String>>,
    right_aligned: Vec<bool>,
}

impl Table {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new<S: AsRef<str>>(headings: impl IntoIterator<Item = S>) -> Self {
        let (headings, right_aligned) = headings
            .into_iter()
            .map(|heading| {
                let heading = heading.as_ref();
                (printable(heading.trim_start_matches('>')), heading.starts_with('>'))
            })
            .unzip();
        Self { rows: vec![headings], right_aligned }
    }

    pub fn row<S: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = S>) {
        self.rows.push(cells.into_iter().map(|cell| printable(cell.as_ref())).collect());
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let widest = |column: usize| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max()
        };
        let widths: Vec<usize> = (0..self.right_aligned.len()).filter_map(widest).collect();
        for row in &self.rows {
            let cells =
                row.iter().zip(&widths).zip(&self.right_aligned).map(|((cell, width), right)| {
                    let padding = " ".repeat(width - cell.width());
                    if *right { padding + cell } else { format!("{cell}{padding}") }
                });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_around_wide_and_hostile_names() {
        let mut table = super::Table::new(["NAME", ">N"]);
        table.row(["日本", "10"]);
        table.row(["a\nb", "2"]);
        assert_eq!(table.to_string(), "NAME   N\n日本  10\na\\nb   2\n");
    }
}
