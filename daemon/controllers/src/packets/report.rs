//! What is shown of the cards' settings.

use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::packets::PacketsStatus;
use numasteer_model::series::{Series, gauge};
use numasteer_model::status::Status;
use numasteer_model::text::Block;

pub const NAME: &str = "packets";

/// Each kind of setting, with how many of them are in force.
fn counts(status: &Status) -> [(&'static str, usize); 3] {
    let it: PacketsStatus = status.sections.get(NAME).unwrap_or_default();
    [("rfs", it.rfs_queues), ("xps", it.xps_queues), ("interrupt", it.interrupts)]
}

fn in_words(status: &Status) -> Vec<String> {
    let words = |(kind, count): (&str, usize)| {
        let queues = format!("{count} queue{}", if count == 1 { "" } else { "s" });
        match kind {
            "interrupt" => format!("interrupts moved for {queues}"),
            _ => format!("{} on {queues}", kind.to_uppercase()),
        }
    };
    counts(status).into_iter().filter(|(_, count)| *count > 0).map(words).collect()
}

pub fn series(status: &Status) -> Vec<Series> {
    let sample =
        |(kind, count): (&str, usize)| (vec![("setting", kind.into())], Some(count as f64));
    vec![
        gauge("steered_queues", "Queues of network cards that have a setting of numasteer's.")
            .samples(counts(status).map(sample)),
    ]
}

pub fn facts(status: &Status) -> Vec<Fact> {
    let fact = |words| {
        Fact::new(EventKind::Host, format!("packets are steered: {words}"))
            .until(format!("packet steering has ended: {words}"))
    };
    in_words(status).into_iter().map(fact).collect()
}

pub fn text(status: &Status) -> Vec<Block> {
    let words = in_words(status).join(", ");
    let reason = status.sections.get::<PacketsStatus>(NAME).and_then(|it| it.reason);
    let set = (!words.is_empty()).then_some(Block::Line { label: "Cards", text: words });
    let warning = reason
        .map(|why| Block::Line { label: "Warning", text: format!("steering packets: {why}") });
    set.into_iter().chain(warning).collect()
}
