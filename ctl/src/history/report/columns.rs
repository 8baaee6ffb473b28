//! The stored figures, gathered into as many columns as a plot can show.

use std::collections::BTreeMap;

use numasteer_model::ClusterName;
use numasteer_model::history::{self, ClusterFigures, Figures, Span};
use numasteer_model::watch::Totals;

use crate::history::Store;

const MOST_COLUMNS: u64 = 240;

pub struct Columns {
    pub within: Span,
    /// Of each column, in seconds.
    pub width: u64,
    pub gaps: Vec<Span>,
    pub clusters: BTreeMap<ClusterName, Series>,
    pub host: Option<Series>,
}

pub struct Series {
    pub whole: ClusterFigures,
    pub columns: Vec<ClusterFigures>,
}

impl Columns {
    pub fn read(store: &Store, within: Span) -> anyhow::Result<Self> {
        let width = within.seconds().div_ceil(MOST_COLUMNS).max(1);
        let count = within.seconds().div_ceil(width).max(1) as usize;
        let column =
            |time: u64| ((time.saturating_sub(within.since) / width) as usize).min(count - 1);
        let (mut clusters, mut spans) = (BTreeMap::new(), Vec::new());
        let host = Figures::host();
        store.reader.figures(within, |span, figures| {
            spans.push(span);
            let reached = column(span.since)..=column(span.until.saturating_sub(1).max(span.since));
            // A record that reaches over an edge counts for its share of the time.
            let share_in = |since: u64, until: u64| match span.seconds() {
                0 => 1.0,
                all => {
                    until.min(span.until).saturating_sub(since.max(span.since)) as f64 / all as f64
                }
            };
            for (name, mut figures) in
                figures.0.into_iter().filter(|(name, _)| *name == host || store.is_about(name))
            {
                let series = clusters.entry(name).or_insert_with(|| Series {
                    whole: ClusterFigures::default(),
                    columns: vec![ClusterFigures::default(); count],
                });
                series.whole += &figures.scaled(share_in(within.since, within.until));
                // Only the whole shows whose time it was.
                figures.totals = Totals::default();
                for at in reached.clone() {
                    let left = within.since + at as u64 * width;
                    series.columns[at] += &figures.scaled(share_in(left, left + width));
                }
            }
        })?;
        let host = clusters.remove(&host);
        Ok(Self { within, width, gaps: history::gaps(spans, within), clusters, host })
    }

    /// The points of each unbroken line: none is drawn over a gap, or where a figure is unknown.
    pub fn runs(&self, values: &[Option<f64>]) -> Vec<Vec<(i64, f64)>> {
        let left = |at: usize| (self.within.since + at as u64 * self.width).min(self.within.until);
        let middle = |at: usize| left(at).midpoint(left(at + 1));
        let is_joined = |&(a, _): &(usize, f64), &(b, _): &(usize, f64)| {
            a + 1 == b
                && !self.gaps.iter().any(|gap| gap.since < middle(b) && gap.until > middle(a))
        };
        let known = values.iter().enumerate().filter_map(|(at, value)| Some((at, (*value)?)));
        let known: Vec<(usize, f64)> = known.collect();
        let points = |run: &[(usize, f64)]| {
            let ((first, start), (last, end)) = (run[0], run[run.len() - 1]);
            let middles = run.iter().map(|&(at, value)| (middle(at), value));
            [(left(first), start)]
                .into_iter()
                .chain(middles)
                .chain([(left(last + 1), end)])
                .map(|(time, value)| (time as i64, value))
                .collect()
        };
        known.chunk_by(is_joined).map(points).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_at_an_unknown_figure_and_at_a_gap_narrower_than_a_column() {
        let (within, gaps) = (Span { since: 0, until: 500 }, vec![Span { since: 398, until: 401 }]);
        let columns = Columns { within, width: 100, gaps, clusters: BTreeMap::new(), host: None };
        let runs = columns.runs(&[Some(1.0), None, Some(2.0), Some(3.0), Some(4.0)]);
        let ends: Vec<_> = runs.iter().map(|run| (run[0], run[run.len() - 1])).collect();
        assert_eq!(
            ends,
            [((0, 1.0), (100, 1.0)), ((200, 2.0), (400, 3.0)), ((400, 4.0), (500, 4.0))]
        );
    }
}
