//! A share of the CPU, as systemd counts it and as the scheduler does.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What one step of nice is worth to the scheduler.
const STEP: f64 = 1.25;

/// From 1 to 10,000. Busy processes share a CPU in the ratio of their weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Weight(pub u16);

/// From -20, which gets the most, to 19.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Nice(pub i8);

impl Weight {
    pub const LEAST: Self = Self(1);
    pub const PLAIN: Self = Self(100);
    pub const MOST: Self = Self(10_000);

    /// The nearest step, where `plain` is what the server has at weight 100.
    pub fn as_nice(self, plain: Nice) -> Nice {
        let steps = (f64::from(Self::PLAIN.0) / f64::from(self.0)).log(STEP).round();
        Nice((f64::from(plain.0) + steps).clamp(-20.0, 19.0) as i8)
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self::PLAIN
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_count_from_the_servers_own_nice_value() {
        let weights = [1, 20, 50, 100, 300, 10_000].map(Weight);
        assert_eq!(weights.map(|it| it.as_nice(Nice(0)).0), [19, 7, 3, 0, -5, -20]);
        assert_eq!(weights.map(|it| it.as_nice(Nice(-5)).0), [16, 2, -2, -5, -10, -20]);
    }
}
