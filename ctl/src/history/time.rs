//! Times as people type them, and as they are shown: in this host's zone.

use std::collections::BTreeMap;

use anyhow::bail;
use jiff::civil::{DateTime, Time};
use jiff::tz::{self, Offset, TimeZone};
use jiff::{Timestamp, ZonedDateTime};
use numasteer_model::history::{self, Span};

use crate::failure::BadInput;

pub const HELP: &str = "A time is RFC 3339, a local time such as 03:10 or '2026-03-01 03:10', one \
    with a zone as in the server's log, or an age such as 2h.";

/// For clap. Gives Unix seconds.
pub fn parse(text: &str) -> Result<u64, String> {
    parse_at(text, &ZonedDateTime::now())
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Result<u64, String> {
    let second = (read_with_zone(text.trim(), now)?)
        .or_else(|| read(&text.trim().to_lowercase(), now))
        .or_else(|| age(text.trim(), now))
        .ok_or("give a time such as 03:10 or 2026-03-01T03:10:00Z, or an age such as 2h")?;
    if second > now.timestamp().as_second() + 1 {
        return Err("that is in the future".into());
    }
    Ok(second.try_into().unwrap_or(0))
}

fn age(text: &str, now: &ZonedDateTime) -> Option<i64> {
    let text = text.strip_suffix("ago").unwrap_or(text);
    let age = history::duration(text)?.as_secs().try_into().unwrap_or(i64::MAX);
    Some(now.timestamp().as_second().saturating_sub(age))
}

/// As PostgreSQL's log has it: a time, a space, and a zone such as `CET` or `+04`.
fn read_with_zone(text: &str, now: &ZonedDateTime) -> Result<Option<i64>, String> {
    let Some((time, name)) = text.rsplit_once(' ').filter(|(time, _)| time.contains(':')) else {
        return Ok(None);
    };
    let read_in = |zone| read(&time.trim().to_lowercase(), &now.with_time_zone(zone));
    let Some(roughly) = read_in(TimeZone::UTC) else { return Ok(None) };
    let zone = match (numeric_offset(name), name.to_uppercase().as_str()) {
        (Some(offset), _) => Some(TimeZone::fixed(offset)),
        (_, "UTC" | "GMT" | "Z") => Some(TimeZone::UTC),
        (_, name) if name.contains('/') => TimeZone::get(name).ok(),
        (_, name) => abbreviated(name, roughly, now.time_zone())?.map(TimeZone::fixed),
    };
    Ok(zone.and_then(read_in))
}

fn numeric_offset(name: &str) -> Option<Offset> {
    let utc = |text: String| text.parse::<Timestamp>().ok();
    let epoch_there =
        utc(format!("1970-01-01T00:00:00{name}")).filter(|_| name.starts_with(['+', '-']))?;
    Offset::from_seconds((-epoch_there.as_second()).try_into().ok()?).ok()
}

/// What an abbreviation meant at about that time: in this host's zone, or else in all that use it.
fn abbreviated(name: &str, roughly: i64, host: &TimeZone) -> Result<Option<Offset>, String> {
    const DAY: i64 = 86_400;
    let meaning_in = |zone: &TimeZone| {
        [roughly - DAY, roughly + DAY].into_iter().find_map(|second| {
            let info = zone.to_offset_info(Timestamp::from_second(second).ok()?);
            info.abbreviation().eq_ignore_ascii_case(name).then(|| info.offset())
        })
    };
    if let Some(offset) = meaning_in(host) {
        return Ok(Some(offset));
    }
    let mut meanings = BTreeMap::new();
    for place in tz::db().available() {
        if let Some(offset) = TimeZone::get(place.as_str()).ok().as_ref().and_then(meaning_in) {
            meanings.entry(offset).or_insert_with(|| format!("{offset} as in {place}"));
        }
    }
    if meanings.len() > 1 {
        let choices = Vec::from_iter(meanings.into_values()).join(", or ");
        return Err(format!("the zone {name} is ambiguous; in its place give {choices}"));
    }
    Ok(meanings.into_keys().next())
}

fn read(text: &str, now: &ZonedDateTime) -> Option<i64> {
    if text == "now" {
        return Some(now.timestamp().as_second());
    } else if let Ok(exact) = text.parse::<Timestamp>() {
        return Some(exact.as_second());
    }
    let local = |time: DateTime| now.time_zone().to_timestamp(time).ok().map(Timestamp::as_second);
    // Without their separators, `0310` and `20260301` could be anything.
    if text.find('-') == Some(4) {
        return local(text.parse().ok()?);
    }
    let is_plain = text.contains(':') && text.chars().all(|c| c.is_ascii_digit() || c == ':');
    let time: Time =
        is_plain.then(|| format!("{text:0>0$}", 5 + text.len() / 7 * 3))?.parse().ok()?;
    let today = local(now.date().to_datetime(time))?;
    let yesterday = || local(now.date().yesterday().ok()?.to_datetime(time));
    if today <= now.timestamp().as_second() { Some(today) } else { yesterday() }
}

pub fn now() -> u64 {
    Timestamp::now().as_second().try_into().unwrap_or(0)
}

/// Without `until`, it lasts until now.
pub fn between(since: u64, until: Option<u64>) -> anyhow::Result<Span> {
    if until.is_some_and(|until| until <= since) {
        bail!(BadInput("--until must be after --since".into()));
    }
    Ok(Span { since, until: until.unwrap_or_else(now).max(since) })
}

pub fn local(unix_time: u64) -> ZonedDateTime {
    let time = i64::try_from(unix_time).ok().and_then(|it| Timestamp::from_second(it).ok());
    time.unwrap_or(Timestamp::MAX).to_zoned_datetime(TimeZone::system())
}

/// RFC 3339, so that it can be given back to `--at`.
pub fn shown(unix_time: u64) -> String {
    local(unix_time).strftime("%Y-%m-%dT%H:%M:%S%:z").to_string().replace("+00:00", "Z")
}

/// In its two largest units.
pub fn length(seconds: u64) -> String {
    let exact = humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is 09:00 in Berlin, on the morning after the clocks went forward.
    fn parsed(text: &str) -> Result<String, String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-03-29T07:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(berlin);
        parse_at(text, &now)
            .map(|second| Timestamp::from_second(second as i64).unwrap().to_string())
    }

    #[test]
    fn each_spelling_gives_its_instant() {
        for (texts, instant) in [
            (&["03:10", "3:10", " 3:10:00 ", "1:10 UTC", "5h50m", "350 min ago"][..], "29T01:10"),
            (&["2026-03-29 03:10", "2026-03-29T01:10:00Z", "2026-03-29 04:10:00.5+03"], "29T01:10"),
            (&["2026-03-29 01:10:00.123 UTC", "2026-03-29t03:10:00+02:00"], "29T01:10"),
            (&["2026-03-29 03:10:00 CEST", "2026-03-29 02:10:00 CET", "01:10 gmt"], "29T01:10"),
            (&["2026-03-29 05:10:00.5 +04", "2026-03-29 06:40:00 +0530", "22:10 -03"], "29T01:10"),
            (&["2026-03-29 10:10:00 JST", "2026-03-29 10:10 Asia/Tokyo"], "29T01:10"),
            (&["23:30"], "28T22:30"),
            (&["2026-03-28"], "27T23:00"),
            (&["now", "0s", "09:00"], "29T07:00"),
        ] {
            for text in texts {
                assert_eq!(parsed(text), Ok(format!("2026-03-{instant}:00Z")), "{text}");
            }
        }
        assert_eq!(parsed("900 years"), Ok("1970-01-01T00:00:00Z".into()));
    }

    #[test]
    fn what_is_ambiguous_or_to_come_is_refused() {
        for text in ["", "310", "0310", "25:00", "01/02/2026", "03:10+05", "2026-02-30", "3:10 pm"]
        {
            assert!(parsed(text).unwrap_err().contains("such as"), "{text}");
        }
        let why = parsed("2026-03-01 03:10:02 IST").unwrap_err();
        assert!(why.contains("IST is ambiguous") && why.contains("+05:30 as in Asia/"), "{why}");
        assert_eq!(parsed("2026-03-29 09:05"), Err("that is in the future".into()));
    }
}
