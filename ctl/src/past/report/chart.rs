//! One plot over time, with its gaps shaded and events marked.

use numasteer_model::past::{Event, EventKind, Span};
use plotters::prelude::*;

use super::columns::Columns;
use super::html;
use crate::past::time;

const SIZE: (u32, u32) = (560, 200);
const LABELS: RGBColor = RGBColor(0x55, 0x5c, 0x66);
const RULES: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
pub const GAP: RGBColor = RGBColor(0xcf, 0xd3, 0xd9);
/// Marks that are closer than this many pixels become one.
const MARK_WIDTH: i32 = 9;
/// More rules than this would hide the plot.
const MOST_RULED_MARKS: usize = 20;
const MOST_IN_A_HINT: usize = 3;

pub struct Line {
    pub name: String,
    pub colour: RGBColor,
    /// One for each column.
    pub values: Vec<Option<f64>>,
}

pub struct Scale {
    /// The axis reaches at least this far, so that noise does not fill the plot.
    pub least_top: f64,
    pub label: fn(f64) -> String,
}

pub fn svg(
    columns: &Columns,
    lines: &[Line],
    scale: &Scale,
    marks: &[&Event],
) -> anyhow::Result<String> {
    let Span { since, until } = columns.within;
    let highest = lines.iter().flat_map(|line| line.values.iter().flatten().copied());
    let top = (highest.fold(0.0, f64::max) * 1.05).clamp(scale.least_top, 1e15);
    let (ticks, format) = ticks(columns.within);
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_top(14)
        .margin_right(20)
        .x_label_area_size(24)
        .y_label_area_size(56)
        .build_cartesian_2d((since..until.max(since + 1)).with_key_points(ticks), 0.0..top)?;
    let x = |time: u64| area_x(chart.plotting_area().get_pixel_range().0, columns.within, time);
    let marks = marked(marks, x);
    let mut shaded: Vec<_> = columns.gaps.iter().map(|gap| (x(gap.since), x(gap.until))).collect();
    shaded.dedup();
    for (left, right) in shaded {
        let corners = [(left, 14), (right.max(left + 1), SIZE.1 as i32 - 24)];
        area.draw(&Rectangle::new(corners, GAP.filled()))?;
    }
    (chart.configure_mesh().max_light_lines(0).bold_line_style(RULES).axis_style(LABELS))
        .label_style(("sans-serif", 15).into_font().color(&LABELS))
        .x_label_formatter(&|tick| time::local(*tick).strftime(format).to_string())
        .y_labels(5)
        .y_label_formatter(&|value| (scale.label)(*value))
        .draw()?;
    for line in lines {
        let runs = columns.runs(&line.values).into_iter();
        chart.draw_series(runs.map(|run| PathElement::new(run, line.colour.stroke_width(2))))?;
    }
    area.present()?;
    drop((chart, area));
    // plotters has no way to give a shape a hint.
    Ok(svg.replace("</svg>", &format!("{marks}</svg>")))
}

fn area_x(pixels: std::ops::Range<i32>, within: Span, time: u64) -> i32 {
    let share = time.saturating_sub(within.since) as f64 / within.seconds().max(1) as f64;
    pixels.start + (share.min(1.0) * f64::from(pixels.end - pixels.start - 1)) as i32
}

/// `events` are in the order of time.
fn marked(events: &[&Event], x: impl Fn(u64) -> i32) -> String {
    let cell = |event: &Event| x(event.unix_time) / MARK_WIDTH;
    let groups: Vec<_> = events.chunk_by(|a, b| cell(a) == cell(b)).collect();
    let mark = |group: &&[&Event]| {
        let decision = group.iter().find(|event| event.kind == EventKind::Decision);
        let class = if decision.is_some() { "decision" } else { "change" };
        let x = x(decision.unwrap_or(&group[0]).unix_time);
        let line = |it: &&Event| html::text(&format!("{} {}", time::shown(it.unix_time), it.text));
        let mut hint: Vec<String> = group.iter().take(MOST_IN_A_HINT).map(line).collect();
        let more = group.len() - hint.len();
        hint.extend((more > 0).then(|| format!("and {more} more")));
        let rule = (groups.len() <= MOST_RULED_MARKS)
            .then(|| format!(r#"<path class="rule" d="M{x} 12V{}"/>"#, SIZE.1 - 24));
        let (hint, rule) = (hint.join("\n"), rule.unwrap_or_default());
        format!(r#"<g class="{class}"><title>{hint}</title><path d="M{x} 12l-4-9h8z"/>{rule}</g>"#)
    };
    groups.iter().map(mark).collect()
}

/// Round local times, and how to write them.
fn ticks(within: Span) -> (Vec<u64>, &'static str) {
    const MOST: u64 = 7;
    const DAY: u64 = 86_400;
    let steps = [5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14_400, 21_600, 43_200];
    let least = within.seconds().div_ceil(MOST);
    let step = steps.into_iter().find(|step| *step >= least).unwrap_or(least.next_multiple_of(DAY));
    let offset = |time: u64| i64::from(time::local(time).offset().seconds());
    let [first, last] = [within.since, within.until].map(|it| it.saturating_add_signed(offset(it)));
    let local = (first.next_multiple_of(step)..=last).step_by(step as usize);
    let ticks = local.map(|it| it.saturating_add_signed(-offset(it)));
    let format = match step {
        ..60 => "%H:%M:%S",
        60..21_600 => "%H:%M",
        21_600..DAY => "%a %H:%M",
        _ => "%b %-d",
    };
    (ticks.filter(|it| (within.since..=within.until).contains(it)).collect(), format)
}
