//! A line chart, or a stacked one, as SVG, with its legend.

use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;

use super::{Colour, GREY, PINK, key, text};

const WIDTH: u32 = 560;
/// A stacked chart takes the whole page.
const STACKED_WIDTH: u32 = 1160;
const TOP_MARGIN: i32 = 14;
const INK: Colour = Colour(0x55, 0x5c, 0x66);
const GRID: Colour = Colour(0xe4, 0xe7, 0xeb);
/// Marks that are closer than this many pixels become one.
const MARK_WIDTH: i32 = 9;
/// More rules than this would hide the plot.
const MOST_RULED_MARKS: usize = 20;
const MOST_IN_A_HINT: usize = 3;
/// A saved result may hold any figure.
const LARGEST: f64 = 1e15;

pub struct Chart<'a> {
    pub height: u32,
    pub x: &'a XAxis,
    pub y: YAxis,
    pub lines: Vec<Line>,
}

/// Charts that stand together share one.
#[derive(Default)]
pub struct XAxis {
    pub range: Range<i64>,
    pub title: Option<&'static str>,
    pub ticks: Vec<(i64, String)>,
    pub shaded: Vec<Range<i64>>,
    pub highlighted: Vec<Range<i64>>,
    /// A dashed line, and its label.
    pub rule: Option<(i64, &'static str)>,
    /// From left to right.
    pub marks: Vec<Mark>,
}

/// A triangle above the plot, with a hint.
pub struct Mark {
    pub at: i64,
    pub is_decision: bool,
    pub hint: String,
}

#[derive(Clone, Copy)]
pub enum YAxis {
    /// It reaches at least this far, so that noise does not fill the plot.
    FromZero {
        least_top: f64,
        label: fn(f64) -> String,
    },
    Logarithmic,
}

pub struct Line {
    /// An empty one is left out of the legend.
    pub name: String,
    pub colour: Colour,
    /// The points of each unbroken stretch.
    pub runs: Vec<Vec<(i64, f64)>>,
    /// Points to be dotted, each with its lowest, middle and highest value.
    pub spreads: Vec<(i64, [f64; 3])>,
}

/// For an axis: `0.25`, `40`, `1.5k`.
pub fn number(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", number(value / 1e6)),
        1e3.. => format!("{}k", number(value / 1e3)),
        _ => ((value * 1000.0).round() / 1000.0).to_string(),
    }
}

impl Chart<'_> {
    pub fn html(&self) -> Result<String> {
        self.with_legend(false)
    }

    /// Each line is the top of an area, which lies on the one before.
    pub fn stacked_html(&self) -> Result<String> {
        self.with_legend(true)
    }

    fn with_legend(&self, is_stacked: bool) -> Result<String> {
        let (mut svg, shape) = (String::new(), if is_stacked { "area" } else { "line" });
        let marks = self.draw(&mut svg, is_stacked)?;
        let named = self.lines.iter().filter(|line| !line.name.is_empty());
        let legend: String = named.map(|line| key(shape, line.colour, &line.name)).collect();
        // plotters has no way to give a shape a hint.
        Ok(svg.replace("</svg>", &format!("{marks}</svg>")) + &legend)
    }

    /// Returns the marks, which are yet to be added.
    fn draw(&self, svg: &mut String, is_stacked: bool) -> Result<String> {
        let Self { height, x, y, lines } = self;
        let (heights, y_ticks) = self.heights();
        let below = if x.title.is_some() { 44 } else { 24 };
        let across = x.range.start..x.range.end.max(x.range.start + 1);
        let ticks = x.ticks.iter().map(|(at, _)| *at).collect();
        let width = if is_stacked { STACKED_WIDTH } else { WIDTH };
        let area = SVGBackend::with_string(svg, (width, *height)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_top(TOP_MARGIN)
            .margin_right(20)
            .x_label_area_size(below)
            .y_label_area_size(56)
            .build_cartesian_2d(across.clone().with_key_points(ticks), heights.clone())?;
        let pixel = |at: i64| chart.backend_coord(&(at.clamp(across.start, across.end), 0.0)).0;
        let bottom = *height as i32 - below;
        let marks = marks(&x.marks, pixel, bottom);
        for (ranges, colour) in [(&x.shaded, GREY), (&x.highlighted, PINK)] {
            let mut ranges: Vec<_> =
                ranges.iter().map(|it| (pixel(it.start), pixel(it.end))).collect();
            ranges.dedup();
            for (left, right) in ranges {
                let corners = [(left, TOP_MARGIN), (right.max(left + 1), bottom)];
                area.draw(&Rectangle::new(corners, colour.filled()))?;
            }
        }

        let font = ("sans-serif", 15).into_font().color(&INK);
        let x_label =
            |at: &i64| x.ticks.iter().find(|tick| tick.0 == *at).map(|tick| tick.1.clone());
        (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(INK))
            .label_style(font.clone())
            .x_desc(x.title.unwrap_or_default())
            .x_label_formatter(&|at| x_label(at).unwrap_or_default())
            .y_labels(y_ticks)
            .y_label_formatter(&|height| y.label(*height))
            .draw()?;
        if let Some((at, label)) = x.rule.filter(|(at, _)| across.contains(at)) {
            let ends = [(at, heights.start), (at, heights.end)];
            chart.draw_series(DashedLineSeries::new(ends, 4, 4, INK.into()))?;
            chart.draw_series([EmptyElement::at(ends[1]) + Text::new(label, (5, 2), font)])?;
        }
        for Line { colour, runs, .. } in lines.iter().rev().filter(|_| is_stacked) {
            for run in runs {
                let points = run.iter().map(|&(at, value)| (at, y.height(value)));
                let feet =
                    [run.last(), run.first()].into_iter().flatten().map(|(at, _)| (*at, 0.0));
                chart.draw_series([Polygon::new(
                    Vec::from_iter(points.chain(feet)),
                    colour.filled(),
                )])?;
            }
        }
        for Line { colour, runs, spreads, .. } in lines.iter().filter(|_| !is_stacked) {
            chart.draw_series(runs.iter().map(|run| {
                let points: Vec<_> = run.iter().map(|&(at, value)| (at, y.height(value))).collect();
                PathElement::new(points, colour.stroke_width(2))
            }))?;
            for &(at, spread) in spreads {
                let [low, middle, high] = spread.map(|value| y.height(value));
                chart.draw_series([Circle::new((at, middle), 3, colour.filled())])?;
                chart.draw_series([ErrorBar::new_vertical(
                    at,
                    low,
                    middle,
                    high,
                    colour.filled(),
                    6,
                )])?;
            }
        }
        area.present()?;
        Ok(marks)
    }

    /// The vertical axis's range, and the most labels that it gets.
    fn heights(&self) -> (Range<f64>, usize) {
        let heights = self.lines.iter().flat_map(|line| {
            let points = line.runs.iter().flatten().map(|(_, value)| *value);
            points.chain(line.spreads.iter().flat_map(|(_, spread)| *spread))
        });
        let heights = heights.map(|value| self.y.height(value));
        let top = heights.clone().fold(0.0, f64::max);
        match self.y {
            YAxis::FromZero { least_top, .. } => (0.0..(top * 1.05).max(least_top), 6),
            YAxis::Logarithmic => {
                let (bottom, top) = (heights.fold(top, f64::min).floor(), top.floor() + 1.0);
                (bottom..top, (top - bottom) as usize + 1)
            }
        }
    }
}

impl YAxis {
    fn height(self, value: f64) -> f64 {
        match self {
            Self::FromZero { .. } => value.clamp(0.0, LARGEST),
            Self::Logarithmic => value.clamp(0.001, LARGEST).log10(),
        }
    }

    fn label(self, height: f64) -> String {
        match self {
            Self::FromZero { label, .. } => label(height),
            Self::Logarithmic => number(10_f64.powf(height)),
        }
    }
}

fn marks(marks: &[Mark], pixel: impl Fn(i64) -> i32, bottom: i32) -> String {
    let cell = |mark: &Mark| pixel(mark.at) / MARK_WIDTH;
    let groups: Vec<_> = marks.chunk_by(|a, b| cell(a) == cell(b)).collect();
    let draw = |group: &&[Mark]| {
        let decision = group.iter().find(|mark| mark.is_decision);
        let class = if decision.is_some() { "decision" } else { "change" };
        let x = pixel(decision.unwrap_or(&group[0]).at);
        let mut hint: Vec<String> =
            group.iter().take(MOST_IN_A_HINT).map(|it| text(&it.hint)).collect();
        let more = group.len() - hint.len();
        hint.extend((more > 0).then(|| format!("and {more} more")));
        let rule = (groups.len() <= MOST_RULED_MARKS)
            .then(|| format!(r#"<path class="rule" d="M{x} 12V{bottom}"/>"#));
        let (hint, rule) = (hint.join("\n"), rule.unwrap_or_default());
        format!(r#"<g class="{class}"><title>{hint}</title><path d="M{x} 12l-4-9h8z"/>{rule}</g>"#)
    };
    groups.iter().map(draw).collect()
}
