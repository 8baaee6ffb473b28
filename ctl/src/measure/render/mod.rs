//! Measurements as text and as a page.

mod chart;
pub mod commit;
pub mod comparison;
pub mod live;
pub mod page;
pub mod sweep;
pub mod waits;

use numasteer_model::analysis::ratio::Ratio;

const UNAVAILABLE: &str = "unavailable";

/// `48,954`, and about three digits for small figures: `37.9`, `3.83`.
fn figure(value: f64) -> String {
    if value < 99.95 {
        return format!("{value:.*}", if value < 9.995 { 2 } else { 1 });
    }
    let mut digits = format!("{value:.0}");
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

pub fn clients(count: u32) -> String {
    format!("{count} client{}", if count == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.005 { "<1%".into() } else { format!("{:.0}%", share * 100.0) }
}

fn interval(ratio: &Ratio) -> String {
    if ratio.high > 100.0 * ratio.low {
        return "too few runs".into();
    }
    format!("{} to {}", figure(ratio.low), figure(ratio.high))
}

#[cfg(test)]
mod tests {
    #[test]
    fn figures_are_grouped_and_rounded() {
        let shown = [3.834, 37.88, 850.4, 1000.0, 48_954.0, 1_372_170.0].map(super::figure);
        assert_eq!(shown, ["3.83", "37.9", "850", "1,000", "48,954", "1,372,170"]);
    }
}
