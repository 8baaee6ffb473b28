//! What the parts of a screen are made of.

use numasteer_model::text::{percent, printable};
use ratatui::layout::Constraint;
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Row, Table};

use super::screen::Screen;

pub fn section(title: &str) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(Span::styled(format!("{title} "), Modifier::BOLD))
}

pub fn hue(screen: &Screen, colour: Color) -> Style {
    if screen.colour { colour.into() } else { Style::new() }
}

/// A heading that starts with `>` aligns its column to the right.
pub fn table<const N: usize>(
    title: &str,
    columns: [(&str, Constraint); N],
    rows: impl Iterator<Item = [String; N]>,
) -> Table<'static> {
    let row = |cells: [String; N]| {
        Row::new(cells.iter().zip(columns).map(|(cell, (heading, _))| {
            let line = Line::from(printable(cell));
            if heading.starts_with('>') { line.right_aligned() } else { line }
        }))
    };
    let headings = row(columns.map(|(heading, _)| heading.trim_start_matches('>').into()));
    Table::new(rows.map(row), columns.map(|(_, width)| width))
        .header(headings.style(Modifier::DIM))
        .column_spacing(2)
        .block(section(title))
}

pub fn gauge(share: f64) -> String {
    const WIDTH: usize = 10;
    let filled = (share.clamp(0.0, 1.0) * WIDTH as f64).round() as usize;
    format!("{:·<WIDTH$} {:>4}", "■".repeat(filled), percent(share))
}
