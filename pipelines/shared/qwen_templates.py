"""The chat wrappers that the Qwen-Image models and Boogu-Image were trained with."""

GENERATE_INSTRUCTION = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)
EDIT_INSTRUCTION = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), "
    "then explain how the user's text instruction should alter or modify the image. Generate a new image that "
    "meets the user's requirements while maintaining consistency with the original input where appropriate."
)
BOOGU_INSTRUCTION = (
    "You are a helpful assistant that generates high-quality images based on user instructions. "
    "The instructions are as follows."
)
IMAGE_SLOT = "<|vision_start|><|image_pad|><|vision_end|>"


def chat(instruction: str, text: str) -> str:
    return f"<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
