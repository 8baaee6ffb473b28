//! Reading names and settings as the bytes that the server stores.
//!
//! Roles and databases are shared by all databases, each name in the encoding of the one that it
//! was made from. A server that converts or checks them fails the whole query over one name.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use postgres::types::{FromSql, ToSql, Type};
use postgres::{Client, IsolationLevel, Row, Transaction};

use crate::Result;

const UNCONVERTED: &str =
    "SELECT getdatabaseencoding(), set_config('client_encoding', 'SQL_ASCII', $1)";

/// One view of the catalogs, in which text arrives unconverted.
pub struct Verbatim<'a> {
    transaction: Transaction<'a>,
    decoder: Decoder,
}

/// Reads text in the encoding of a session's database, as psql would.
pub struct Decoder(&'static Encoding);

struct Bytes<'a>(&'a [u8]);

impl<'a> Verbatim<'a> {
    pub fn begin(client: &'a mut Client) -> Result<Self> {
        let one_view = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
        let mut transaction = one_view.start()?;
        let row = transaction.query_typed_one(UNCONVERTED, &[(&true, Type::BOOL)])?;
        Ok(Self { transaction, decoder: Decoder(encoding_named(row.try_get(0)?)) })
    }

    pub fn query(
        &mut self,
        query: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>> {
        Ok(self.transaction.query_typed(query, parameters)?)
    }

    pub fn one(&mut self, query: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Row> {
        Ok(self.transaction.query_typed_one(query, parameters)?)
    }

    /// A text column; NULL is empty.
    pub fn bytes(row: &Row, column: usize) -> Result<&[u8]> {
        Ok(row.try_get::<_, Option<Bytes>>(column)?.map_or(&[], |bytes| bytes.0))
    }

    /// A text column for showing.
    pub fn shown(&self, row: &Row, column: usize) -> Result<String> {
        Ok(self.decoder.text(row, column)?.into_owned())
    }
}

impl Decoder {
    /// From now on, all of the session's text arrives unconverted.
    pub fn for_session(client: &mut Client) -> Result<Self> {
        let row = client.query_typed_one(UNCONVERTED, &[(&false, Type::BOOL)])?;
        Ok(Self(encoding_named(row.try_get(0)?)))
    }

    pub fn text<'a>(&self, row: &'a Row, column: usize) -> Result<Cow<'a, str>> {
        Ok(self.0.decode_without_bom_handling(Verbatim::bytes(row, column)?).0)
    }
}

impl<'a> FromSql<'a> for Bytes<'a> {
    fn from_sql(
        _: &Type,
        raw: &'a [u8],
    ) -> std::result::Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(kind: &Type) -> bool {
        <&str as FromSql>::accepts(kind)
    }
}

/// From PostgreSQL's name for it. SQL_ASCII declares none.
fn encoding_named(name: &str) -> &'static Encoding {
    let label = match name {
        "LATIN7" => "iso-8859-13".into(),
        "LATIN8" => "iso-8859-14".into(),
        "LATIN9" => "iso-8859-15".into(),
        "LATIN10" => "iso-8859-16".into(),
        "WIN866" => "cp866".into(),
        "EUC_CN" => "gbk".into(),
        other => other.replace("WIN", "windows-").replace("KOI8", "koi8-").replace('_', "-"),
    };
    Encoding::for_label(label.as_bytes()).unwrap_or(UTF_8)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_servers_encodings_are_known_by_their_names() {
        let names = ["LATIN2", "LATIN9", "WIN1251", "KOI8R", "EUC_JP", "ISO_8859_5", "SQL_ASCII"];
        assert_eq!(
            names.map(|name| super::encoding_named(name).name()),
            [
                "ISO-8859-2",
                "ISO-8859-15",
                "windows-1251",
                "KOI8-R",
                "EUC-JP",
                "ISO-8859-5",
                "UTF-8"
            ]
        );
    }
}
