//! The `weights` switch.

use super::Result;
use super::key::{Key, Layer, PolicySection};

/// When it is off, classes are only counted, and neighbours are left alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Weights {
    #[default]
    On,
    Off,
}

impl Weights {
    pub fn is_on(self) -> bool {
        self == Self::On
    }

    /// An error says why no weight is given.
    pub fn permit(self) -> std::result::Result<(), String> {
        self.is_on().then_some(()).ok_or_else(|| "the policy has `weights: off`".into())
    }
}

impl PolicySection for Weights {
    type Keys = bool;

    fn merge(&mut self, key: Key<bool>, _: Layer) -> Result<()> {
        key.map(|is_on| if is_on { Self::On } else { Self::Off }).merge(self);
        Ok(())
    }
}
