//! Figures as incidents and `top` give them.

use crate::Bytes;

/// Sessions or CPUs: `0.35`, `2.5`, `40`.
pub fn amount(value: f64) -> String {
    let value = value.abs();
    match value {
        9.95.. => format!("{value:.0}"),
        0.995.. => format!("{value:.1}").trim_end_matches(".0").into(),
        0.005.. => format!("{value:.2}"),
        _ => "0".into(),
    }
}

/// `1 session`, `2.5 sessions`.
pub fn counted(value: f64, noun: &str) -> String {
    let number = amount(value);
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        120.0.. => format!("{} min", amount(seconds / 60.0)),
        0.9995.. => format!("{} s", amount(seconds)),
        _ => format!("{} ms", amount(seconds * 1000.0)),
    }
}

pub fn traffic(bytes_per_second: f64) -> String {
    format!("{}/s", Bytes(bytes_per_second as u64).human())
}

/// Nothing if it is unknown.
pub fn usually(usual: Option<f64>, show: fn(f64) -> String) -> String {
    usual.map(|usual| format!(" (usually {})", show(usual))).unwrap_or_default()
}
