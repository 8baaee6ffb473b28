//! Pieces of the page. All text passes through [`text`].

use numasteer_model::text::printable;

pub fn text(raw: &str) -> String {
    let mut html = String::new();
    for c in printable(raw).chars() {
        match c {
            '&' | '<' | '>' | '"' | '\'' => html += &format!("&#{};", u32::from(c)),
            _ => html.push(c),
        }
    }
    html
}

/// Isolated, so that a name which runs from right to left cannot reorder its neighbours.
pub fn name(raw: &str) -> String {
    format!("<bdi>{}</bdi>", text(raw))
}

/// Each column has a heading and a CSS class. The cells are HTML already.
pub fn table<const N: usize>(
    columns: [(&str, &str); N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut html = String::from(r#"<div class="scrolls"><table><tr>"#);
    html.extend(columns.map(|(heading, class)| format!(r#"<th class="{class}">{heading}</th>"#)));
    for row in rows {
        html += "</tr>\n<tr>";
        let cells = row.iter().zip(columns);
        html.extend(cells.map(|(cell, (_, class))| format!(r#"<td class="{class}">{cell}</td>"#)));
    }
    html + "</tr></table></div>"
}
