//! Users store lines, as logs and as the keys of tuning databases. So what a problem prints as never changes.

use oxidnn_miopen::driver::Switches;
use oxidnn_miopen::{NOTATION, bases, command};

#[test]
fn stored_lines_print_as_they_were_read() {
    for row in include_str!("stored/lines-1.tsv").lines().filter(|row| !row.starts_with('#')) {
        let mut cells = row.split('\t');
        let line = cells.next().unwrap();
        let key = cells.next().filter(|key| !key.is_empty()).unwrap_or(line);
        let words = Vec::from_iter(line.split(' ').map(str::to_owned));
        let job = bases::parse(&words, Switches::default()).unwrap_or_else(|why| panic!("{line}: {}", why.message()));
        let case = &job.steps[0].case;
        assert_eq!(command(&*case.problem, &case.scalars), format!("MIOpenDriver {line}"));
        assert_eq!((NOTATION.tuning_key)(&*case.problem), key);
        assert_eq!((NOTATION.tuning_alias)(&*case.problem).as_deref(), cells.next());
    }
}
