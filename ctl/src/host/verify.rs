//! `verify`

use anyhow::Result;
use numasteer_model::host::Verification;
use numasteer_model::host::report::Verdict;

use super::render::{self, NotedTable};
use super::session::{Session, failure};
use crate::output;

const VERDICTS: [(Verdict, &str); 4] = [
    (Verdict::Ok, "ok"),
    (Verdict::Differs, "DIFFERS"),
    (Verdict::Unsupported, "unsupported here"),
    (Verdict::Unknown, "UNKNOWN"),
];

/// Whether the host is as the policy says.
pub fn run(session: &Session, source: &str) -> Result<bool> {
    let policy = session.load(source)?.policy;
    let verification = session.host.verify(&session.needs(&policy)?).map_err(failure)?;
    output::show(session.options, &verification, text)?;
    Ok(verification.ok)
}

fn text(Verification { rows, .. }: &Verification) -> String {
    let mut table = NotedTable::new(["KEY", "CURRENT", "WANTED", "VERDICT"]);
    for row in rows {
        let verdict =
            VERDICTS.iter().find(|(verdict, _)| *verdict == row.verdict).map_or("", |v| v.1);
        let owners = render::owners(&row.owners).filter(|_| row.verdict == Verdict::Differs);
        let cells = [&row.key, render::or_dash(&row.current), &row.wanted, verdict];
        table.row(cells, row.note.clone().into_iter().chain(owners));
    }
    let counts = VERDICTS.iter().filter_map(|(verdict, name)| {
        let count = rows.iter().filter(|row| row.verdict == *verdict).count();
        (count > 0).then(|| format!("{count} {}", name.to_lowercase()))
    });
    match counts.collect::<Vec<_>>().join(", ") {
        counts if counts.is_empty() => "The policy sets nothing on the host.".into(),
        counts => format!("{}{counts}.", table.render()),
    }
}
