//! The shape of throughput over client counts.

use serde::Serialize;

use super::runs::Spread;

/// The knee is the first count that gets this close to the peak.
const KNEE_SHARE: f64 = 0.9;
/// A collapse leaves less than this share of the peak.
pub(super) const COLLAPSE_SHARE: f64 = 0.75;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Curve {
    pub peak_clients: u32,
    pub peak_tps: f64,
    /// Where more clients stop paying; `None` if the last count tried still gained.
    pub knee_clients: Option<u32>,
    pub collapse: Option<Collapse>,
}

/// Throughput that falls past the peak and does not come back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Collapse {
    pub from_clients: u32,
    pub worst_clients: u32,
    /// The share of the peak that is left at `worst_clients`.
    pub share_of_peak: f64,
}

impl Curve {
    /// `points` are client counts in rising order, each with its throughput.
    pub fn of(points: &[(u32, Spread)]) -> Option<Self> {
        let by_median = |a: &&(u32, Spread), b: &&(u32, Spread)| a.1.median.total_cmp(&b.1.median);
        let &(peak_clients, peak) = points.iter().max_by(by_median)?;
        let knee = points.iter().position(|(_, tps)| tps.median >= KNEE_SHARE * peak.median)?;

        // Runs that overlap the peak's are noise, whatever their median.
        let has_fallen = |(clients, tps): &&(u32, Spread)| {
            *clients > peak_clients
                && tps.median < COLLAPSE_SHARE * peak.median
                && tps.max < peak.min
        };
        let fallen = &points[points.len() - points.iter().rev().take_while(has_fallen).count()..];
        let collapse = fallen.iter().min_by(by_median).map(|&(worst_clients, worst)| Collapse {
            from_clients: fallen[0].0,
            worst_clients,
            share_of_peak: worst.median / peak.median,
        });
        Some(Self {
            peak_clients,
            peak_tps: peak.median,
            knee_clients: (knee + 1 < points.len()).then_some(points[knee].0),
            collapse,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(clients: &[u32], tps: &[f64]) -> Curve {
        let spreads = tps.iter().filter_map(|&tps| Spread::of(&[tps]));
        Curve::of(&clients.iter().copied().zip(spreads).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn a_sixty_core_host_has_its_knee_at_96_and_collapses() {
        let found = curve(
            &[6, 12, 24, 48, 96, 192, 384],
            &[9490.0, 17558.0, 25681.0, 41175.0, 48954.0, 31887.0, 15564.0],
        );
        assert_eq!(found.knee_clients, Some(96));
        let collapse = found.collapse.unwrap();
        assert_eq!((collapse.from_clients, collapse.worst_clients), (192, 384));
        assert!(collapse.share_of_peak == 15564.0 / 48954.0);
    }

    #[test]
    fn a_plateau_is_no_collapse() {
        let found =
            curve(&[1, 2, 4, 8, 16, 32, 64], &[3.83, 7.55, 14.10, 26.47, 37.88, 38.45, 38.12]);
        assert_eq!((found.knee_clients, found.collapse), (Some(16), None));
    }

    #[test]
    fn a_curve_that_still_rises_has_no_knee() {
        assert_eq!(curve(&[1, 2, 4], &[10.0, 19.0, 36.0]).knee_clients, None);
        assert_eq!(curve(&[8], &[10.0]).knee_clients, None);
        assert_eq!(Curve::of(&[]), None);
    }

    #[test]
    fn neither_a_dip_nor_overlapping_runs_are_a_collapse() {
        assert_eq!(curve(&[1, 2, 4, 8], &[50.0, 100.0, 40.0, 95.0]).collapse, None);
        let noisy = [
            (8, Spread { median: 100.0, min: 70.0, max: 110.0 }),
            (16, Spread { median: 65.0, min: 60.0, max: 105.0 }),
        ];
        assert_eq!(Curve::of(&noisy).unwrap().collapse, None);
    }
}
