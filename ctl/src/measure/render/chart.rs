//! SVG charts over client counts. They hold only figures and our own words.

use std::collections::BTreeSet;

use numasteer_model::analysis::sweep::{Findings, Route, Row};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::figure;

const SIZE: (u32, u32) = (560, 340);
const INK: RGBColor = RGBColor(0x55, 0x5c, 0x66);
const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);

/// Where a figure is drawn along the vertical axis.
#[derive(Clone, Copy)]
enum Scale {
    FromZero,
    Logarithmic,
}

/// The lowest, middle and highest figure of a row.
type Reading = fn(&Row) -> Option<[f64; 3]>;

pub fn colour(route: Route) -> RGBColor {
    match route {
        Route::Direct => RGBColor(0xd5, 0x5e, 0x00),
        Route::Pooled => RGBColor(0x00, 0x72, 0xb2),
    }
}

pub fn throughput(findings: &[Findings], cores: Option<u32>) -> anyhow::Result<String> {
    svg(findings, cores, Scale::FromZero, |row| Some([row.tps.min, row.tps.median, row.tps.max]))
}

pub fn latency(findings: &[Findings], cores: Option<u32>) -> anyhow::Result<String> {
    svg(findings, cores, Scale::Logarithmic, |row| row.p99_ms.map(|p99| [p99; 3]))
}

fn svg(
    findings: &[Findings],
    cores: Option<u32>,
    scale: Scale,
    read: Reading,
) -> anyhow::Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    draw(&area, findings, cores, scale, read)?;
    area.present()?;
    drop(area);
    Ok(svg)
}

fn draw(
    area: &DrawingArea<SVGBackend, Shift>,
    findings: &[Findings],
    cores: Option<u32>,
    scale: Scale,
    read: Reading,
) -> anyhow::Result<()> {
    let rows = || findings.iter().flat_map(|found| &found.rows);
    let counts: BTreeSet<u32> = rows().map(|row| row.clients.max(1)).collect();
    let (Some(&fewest), Some(&most)) = (counts.first(), counts.last()) else { return Ok(()) };
    let across = f64::from(fewest) / 1.3..f64::from(most) * 1.3;
    let heights = || rows().filter_map(read).flatten().map(|value| scale.height(value));
    let top = heights().fold(0.0, f64::max);
    let (bottom, top, marks) = match scale {
        Scale::FromZero => (0.0, (top * 1.08).max(1.0), 6),
        Scale::Logarithmic => {
            let bottom = heights().fold(top, f64::min).floor();
            (bottom, top.floor() + 1.0, (top.floor() - bottom) as usize + 2)
        }
    };

    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(
        across.clone().log_scale().with_key_points(spaced_out(&counts)),
        bottom..top,
    )?;
    let font = ("sans-serif", 16).into_font().color(&INK);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(INK)
        .label_style(font.clone())
        .x_desc("clients")
        .x_label_formatter(&|clients| format!("{clients:.0}"))
        .y_labels(marks)
        .y_label_formatter(&|height| scale.label(*height))
        .draw()?;

    if let Some(rule) = cores.map(|cores| 2.0 * f64::from(cores)).filter(|at| across.contains(at)) {
        chart.draw_series(DashedLineSeries::new(
            [(rule, bottom), (rule, top)],
            4,
            4,
            INK.into(),
        ))?;
        chart
            .draw_series([EmptyElement::at((rule, top)) + Text::new("2 × cores", (5, 2), font)])?;
    }
    for found in findings {
        let colour = colour(found.route);
        let place = |row: &Row| {
            Some((f64::from(row.clients.max(1)), read(row)?.map(|it| scale.height(it))))
        };
        let points: Vec<(f64, [f64; 3])> = found.rows.iter().filter_map(place).collect();
        let middles = || points.iter().map(|&(x, [_, middle, _])| (x, middle));
        chart.draw_series(LineSeries::new(middles(), colour.stroke_width(2)))?;
        chart.draw_series(middles().map(|point| Circle::new(point, 3, colour.filled())))?;
        chart.draw_series(points.iter().map(|&(x, [low, middle, high])| {
            ErrorBar::new_vertical(x, low, middle, high, colour.filled(), 6)
        }))?;
    }
    Ok(())
}

/// The counts whose labels do not run into each other.
fn spaced_out(counts: &BTreeSet<u32>) -> Vec<f64> {
    let mut counts: Vec<f64> = counts.iter().rev().copied().map(f64::from).collect();
    let least_step = (counts[0] / counts[counts.len() - 1]).powf(1.0 / 16.0);
    counts.dedup_by(|smaller, kept| *kept / *smaller < least_step);
    counts
}

impl Scale {
    /// Bounded, since a saved result may hold any figure.
    fn height(self, value: f64) -> f64 {
        match self {
            Self::FromZero => value.clamp(0.0, 1e12),
            Self::Logarithmic => value.clamp(0.001, 1e12).log10(),
        }
    }

    fn label(self, height: f64) -> String {
        let value = match self {
            Self::FromZero => height,
            Self::Logarithmic => 10_f64.powf(height),
        };
        if value < 100.0 { ((value * 1000.0).round() / 1000.0).to_string() } else { figure(value) }
    }
}
