//! `snapshot`

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use numasteer_controllers::host::snapshot::{self, Item};
use numasteer_model::text::printable;
use serde_json::json;
use tar::{EntryType, Header};

use super::session::Session;
use crate::failure::BadInput;
use crate::output;

type Items = BTreeMap<PathBuf, Item>;

pub fn run(session: &Session, output: &Path, policy: Option<&str>) -> Result<()> {
    let name = output.display().to_string();
    let is_empty_dir = output.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if output.symlink_metadata().is_ok() && !is_empty_dir {
        bail!(BadInput(format!("{name} exists already")));
    }
    let policy =
        policy.map(|source| session.load(source)).transpose()?.map(|whole| whole.policy.defaults);
    let items = snapshot::capture(&session.root, policy.as_ref())?;
    let is_archive = name.ends_with(".tar.gz") || name.ends_with(".tgz");
    if is_archive { write_archive(output, &items) } else { write_tree(output, &items) }
        .with_context(|| name.clone())?;
    Ok(output::show(session.options, &json!({"path": name, "files": items.len()}), |_| {
        let name = printable(&name);
        format!(
            "Saved {} files. Read them with: numasteerctl --root {name} plan POLICY",
            items.len()
        )
    })?)
}

fn mode(writable: bool) -> u32 {
    if writable { 0o644 } else { 0o444 }
}

fn write_archive(output: &Path, items: &Items) -> io::Result<()> {
    let file = File::create_new(output)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    let added = items.iter().try_for_each(|(path, item)| {
        let (kind, mode, content) = match item {
            Item::File { content, writable } => (EntryType::Regular, mode(*writable), &content[..]),
            Item::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
            Item::Directory => (EntryType::Directory, 0o755, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        match item {
            Item::Link(target) => archive.append_link(&mut header, path, target),
            _ => archive.append_data(&mut header, path, content),
        }
    });
    added.and_then(|()| archive.into_inner()?.finish().map(drop)).inspect_err(|_| {
        let _ = fs::remove_file(output);
    })
}

fn write_tree(output: &Path, items: &Items) -> io::Result<()> {
    items.iter().try_for_each(|(path, item)| {
        let path = output.join(path);
        fs::create_dir_all(path.parent().unwrap_or(output))?;
        match item {
            Item::File { content, writable } => fs::write(&path, content).and_then(|()| {
                fs::set_permissions(&path, PermissionsExt::from_mode(mode(*writable)))
            }),
            Item::Link(target) => symlink(target, &path),
            Item::Directory => fs::create_dir_all(&path),
        }
    })
}
