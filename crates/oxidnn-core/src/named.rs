//! Enums whose variants have a spelling on the command line.

/// Declares an enum with `ALL`, `name`, `Display`, and a `FromStr` whose error lists the choices.
#[macro_export]
macro_rules! named_enum {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $type:ident as $what:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility enum $type {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $type {
            #[doc(hidden)]
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            #[doc(hidden)]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                let known = Self::ALL.iter().copied().find(|choice| choice.name().eq_ignore_ascii_case(text));
                known.ok_or_else(|| $crate::invalid($what, format!("one of {}", [$($name),+].join(", ")), text))
            }
        }
    };
}
