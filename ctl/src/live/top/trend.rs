//! One figure over the last refreshes.

use numasteer_model::text::{percent, printable};
use numasteer_model::watch::amount;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Modifier};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Sparkline, Wrap};

use super::screen::Screen;
use super::widgets::{hue, section};
use crate::live::wording;

pub fn remote_share(frame: &mut Frame, area: Rect, screen: &Screen) {
    let cluster = screen.status.first();
    let Some(share) = cluster.remote_share else {
        let why = printable(&wording::unavailable(cluster.remote_share_reason.as_deref()));
        let text = Paragraph::new(why).wrap(Wrap { trim: true });
        return frame.render_widget(text.block(section("Remote share")), area);
    };
    let floor = match (cluster.remote_share_floor, wording::floor_below_share(cluster)) {
        (None, _) => String::new(),
        (Some(_), Some(floor)) => format!(", floor {}", percent(floor)),
        (Some(_), None) => ", at its floor".into(),
    };
    let top = |peak: f64| (peak * 4.0).ceil().max(1.0) / 4.0;
    draw(frame, area, screen, &format!("Remote share {}{floor}", percent(share)), top, percent);
}

pub fn sessions(frame: &mut Frame, area: Rect, screen: &Screen) {
    let now = screen.trend.back().copied().flatten().map(amount).unwrap_or_default();
    let top = |peak: f64| peak.max(0.25).log2().ceil().exp2();
    draw(frame, area, screen, format!("Busy sessions {now}").trim_end(), top, amount);
}

/// `top` gives the axis's end for the highest figure.
fn draw(
    frame: &mut Frame,
    area: Rect,
    screen: &Screen,
    title: &str,
    top: fn(f64) -> f64,
    label: fn(f64) -> String,
) {
    let block = section(title);
    let [axis, plot] = Layout::horizontal([Length(5), Fill(1)]).areas(block.inner(area));
    let [plot, scale] = Layout::vertical([Fill(1), Length(1)]).areas(plot);
    frame.render_widget(block, area);

    // The newest refresh is at the right edge.
    let columns = usize::from(plot.width);
    let mut shown: Vec<Option<f64>> = screen.trend.iter().rev().take(columns).copied().collect();
    shown.resize(columns, None);
    let peak = shown.iter().flatten().copied().fold(0.0, f64::max);
    let top = top(peak);
    let eighths = f64::from(plot.height) * 8.0;
    // The thinnest bar tells a measured zero from a gap.
    let bar = |figure: f64| (figure / top * eighths).round().max(1.0) as u64;
    let bars = shown.iter().rev().map(|figure| figure.map(bar));
    let sparkline = Sparkline::default().data(bars).max(eighths as u64);
    frame.render_widget(sparkline.style(hue(screen, Color::Cyan)), plot);

    let mut labels = vec![Line::from(format!("{:>4}", label(top)))];
    labels.resize(usize::from(plot.height.saturating_sub(1)), Line::default());
    labels.push(format!("{:>4}", label(0.0)).into());
    frame.render_widget(Paragraph::new(labels), axis);
    let span = humantime::format_duration(screen.interval * u32::from(plot.width));
    let (earlier, last) = if screen.at.is_some() { ("before", "then") } else { ("ago", "now") };
    frame.render_widget(Line::styled(format!("{span} {earlier}"), Modifier::DIM), scale);
    frame.render_widget(Line::styled(last, Modifier::DIM).right_aligned(), scale);
}
