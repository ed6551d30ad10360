"""A Raspberry Pi's pins, through gpiozero. Active-high only, since gpiozero claims each output at the low level."""

from contextlib import ExitStack

from gpiozero import Factory, InputDevice, OutputDevice

from spudsort.hardware.pins import PinPlan


class GpiozeroPins:
    def __init__(self, plan: PinPlan, factory: Factory) -> None:
        with ExitStack() as stack:
            stack.callback(factory.close)
            self._outputs = {pin: stack.enter_context(OutputDevice(pin, pin_factory=factory)) for pin in plan.outputs}
            self._inputs = {
                pin: stack.enter_context(InputDevice(pin, pull_up=True, pin_factory=factory)) for pin in plan.inputs
            }
            self._exit_stack = stack.pop_all()

    def write(self, pin: int, is_active: bool) -> None:
        self._outputs[pin].value = is_active

    def is_closed(self, pin: int) -> bool:
        return self._inputs[pin].is_active

    def close(self) -> None:
        for output in self._outputs.values():
            output.off()
        self._exit_stack.close()
