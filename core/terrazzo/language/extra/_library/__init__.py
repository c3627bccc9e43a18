"""The functions behind `libdevice`, written in the language. Their float operands are all f32 or all f64."""
