//! Earlier names of what this module exports.

#[deprecated(note = "renamed to `SamplingPace`")]
pub type Attention = super::SamplingPace;
