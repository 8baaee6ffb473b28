//! `check` and `policies`

use std::path::PathBuf;

use anyhow::Result;
use numasteer_model::policy::{nearest, shipped};
use numasteer_model::text::printable;
use serde::Serialize;
use serde_json::json;

use super::render;
use super::session::{Session, failure};
use crate::CommonOptions;
use crate::failure::BadInput;
use crate::output::{self, Table};

#[derive(Serialize)]
struct Checked {
    ok: bool,
    files: Vec<PathBuf>,
    warnings: Vec<String>,
}

pub fn run(session: &Session, source: &str) -> Result<()> {
    let loaded = session.load(source)?;
    let plan = session.host.plan(&session.needs(&loaded.policy)?).map_err(failure)?;
    let refusals = plan.refusals.iter().map(|why| format!("apply would be refused now: {why}"));
    let warnings = refusals.chain(plan.warnings.iter().cloned()).collect();
    let checked = Checked { ok: true, files: loaded.files, warnings };
    Ok(output::show(session.options, &checked, |checked| {
        let files: Vec<String> =
            checked.files.iter().map(|file| file.display().to_string()).collect();
        let files = if files.len() > 1 { render::each("  read ", &files) } else { String::new() };
        format!(
            "{} is valid.\n{files}{}",
            printable(source),
            render::each("Warning: ", &checked.warnings)
        )
    })?)
}

pub fn shipped(options: &CommonOptions, name: Option<&str>) -> Result<()> {
    let Some(name) = name else {
        let summary = |name| shipped::text(name)?.lines().next()?.strip_prefix("# ");
        let mut table = Table::new(["NAME", "FOR"]);
        shipped::names().for_each(|name| table.row([name, summary(name).unwrap_or_default()]));
        let listed = shipped::names().map(|name| json!({"name": name, "summary": summary(name)}));
        let listed = json!({"policies": listed.collect::<Vec<_>>()});
        return Ok(output::show(options, &listed, |_| table.to_string())?);
    };
    let text = shipped::text(name).ok_or_else(|| {
        let hint = nearest(name, shipped::names()).map(|near| format!("; did you mean `{near}`?"));
        BadInput(format!("no shipped policy is called `{name}`{}", hint.unwrap_or_default()))
    })?;
    Ok(output::show(options, &json!({"name": name, "policy": text}), |_| text.into())?)
}
