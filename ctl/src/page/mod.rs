//! HTML pages that need no other file, script or network. Users' text passes through [`text`].

pub mod chart;

use numasteer_model::text::printable;
pub use plotters::style::RGBColor as Colour;

/// Told apart with any colour vision.
pub const COLOURS: [Colour; 7] = [
    Colour(0x00, 0x72, 0xb2),
    Colour(0xd5, 0x5e, 0x00),
    Colour(0x00, 0x9e, 0x73),
    Colour(0xcc, 0x79, 0xa7),
    Colour(0xe6, 0x9f, 0x00),
    Colour(0x56, 0xb4, 0xe9),
    Colour(0x33, 0x22, 0x88),
];
/// For gaps, and for what has no colour of its own.
pub const GREY: Colour = Colour(0xcf, 0xd3, 0xd9);

/// For incidents.
pub const PINK: Colour = Colour(0xfb, 0xe0, 0xdd);

/// The `body` is HTML.
pub fn document(title: &str, body: &str) -> String {
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title>
<style>{}</style></head>
{body}
</html>
"#,
        text(title),
        include_str!("style.css"),
    )
}

/// Safe in an element, and in a quoted attribute.
pub fn text(raw: &str) -> String {
    html_escape::encode_quoted_attribute(&printable(raw)).into()
}

/// Isolated, so that a name which runs from right to left cannot reorder its neighbours.
pub fn name(raw: &str) -> String {
    format!("<bdi>{}</bdi>", text(raw))
}

pub fn css(Colour(red, green, blue): Colour) -> String {
    format!("rgb({red},{green},{blue})")
}

/// A legend's entry for an area.
pub fn area_key(colour: Colour, label: &str) -> String {
    key("area", colour, label)
}

fn key(shape: &str, colour: Colour, label: &str) -> String {
    let swatch = format!(r#"<i class="{shape}" style="background:{}"></i>"#, css(colour));
    format!(r#"<span class="key">{swatch}{}</span>"#, name(label))
}

/// Each is a heading and its HTML. They stand in columns where there is room.
pub fn side_by_side(sections: impl IntoIterator<Item = (String, String)>) -> String {
    let section = |(heading, html): (String, _)| {
        format!("<section><h3>{}</h3>{html}</section>\n", text(&heading))
    };
    format!(
        r#"<div class="side-by-side">{}</div>"#,
        String::from_iter(sections.into_iter().map(section))
    )
}

/// The cells are HTML. As in the terminal's tables, a heading that starts with `>` is over figures.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let line = |tag: &str, cells: [String; N]| {
        let cells = cells.iter().zip(headings).map(|(cell, heading)| {
            let class = if heading.starts_with('>') { r#" class="figure""# } else { "" };
            format!("<{tag}{class}>{cell}</{tag}>")
        });
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let head = line("th", headings.map(|heading| text(heading.trim_start_matches('>'))));
    let body: String = rows.map(|row| line("td", row)).collect();
    format!(r#"<div class="scrolls"><table>{head}{body}</table></div>"#)
}

/// The same for cells of plain text.
pub fn text_table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    table(headings, rows.map(|row| row.map(|cell| text(&cell))))
}
